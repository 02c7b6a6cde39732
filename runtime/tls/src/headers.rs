//! Which requests may get a secret, and where in them it goes.

use base64::prelude::{BASE64_STANDARD, Engine};
use dago_wire::tls::Server;
use hyper::header::{HOST, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, StatusCode};

/// Puts the values in place of the stand-ins, or says why the request is not passed on.
pub fn prepare<B>(request: &mut Request<B>, server: &Server) -> Result<(), (StatusCode, String)> {
    // One address may serve many names, and a front end would hand the value to whichever is asked for.
    let hosts = request
        .headers()
        .get_all(HOST)
        .iter()
        .map(|host| Authority::try_from(host.as_bytes()).ok());
    let named = Vec::from_iter(hosts.chain(request.uri().authority().cloned().map(Some)));
    let is_ours = |one: &Authority| {
        one.host().trim_end_matches('.').eq_ignore_ascii_case(&server.host)
            && !one.as_str().contains('@')
    };
    if !request.headers().contains_key(HOST)
        || !named.iter().all(|one| one.as_ref().is_some_and(is_ours))
    {
        return Err((
            StatusCode::MISDIRECTED_REQUEST,
            format!("this connection is for {} alone", server.host),
        ));
    }
    // The first asks for the headers back, and the second for another server.
    if [Method::TRACE, Method::CONNECT].contains(request.method()) {
        return Err((
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{} is not passed on with a secret", request.method()),
        ));
    }
    for value in request.headers_mut().values_mut() {
        let Ok(text) = str::from_utf8(value.as_bytes()) else { continue };
        let filled = fill_basic(text, server).unwrap_or_else(|| fill(text, server));
        if filled != text {
            *value = HeaderValue::from_bytes(filled.as_bytes())
                .map_err(|why| (StatusCode::BAD_REQUEST, why.to_string()))?;
        }
    }
    Ok(())
}

fn fill(text: &str, server: &Server) -> String {
    server.secrets.iter().fold(text.into(), |text, (stand_in, value)| text.replace(stand_in, value))
}

/// `None` unless `text` is Basic authentication with a stand-in inside.
fn fill_basic(text: &str, server: &Server) -> Option<String> {
    let (scheme, encoded) =
        text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let login = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let filled = Some(fill(&login, server)).filter(|filled| *filled != login)?;
    Some(format!("{scheme} {}", BASE64_STANDARD.encode(filled)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepared(method: &str, target: &str, headers: &[(&str, &str)]) -> Result<Vec<String>, u16> {
        let server =
            Server { host: "api.test".into(), secrets: vec![("STAND-IN".into(), "value".into())] };
        let request = Request::builder().method(method).uri(target);
        let mut request = headers
            .iter()
            .fold(request, |all, &(name, value)| all.header(name, value))
            .body(())
            .unwrap();
        prepare(&mut request, &server).map_err(|(status, _)| status.as_u16())?;
        assert_eq!(request.uri(), target);
        Ok(request.headers().values().skip(1).map(|value| value.to_str().unwrap().into()).collect())
    }

    #[test]
    fn a_stand_in_is_filled_in_any_header_and_inside_basic_authentication() {
        let basic = |login: &str| format!("basic {}", BASE64_STANDARD.encode(login));
        let headers = [
            ("host", "API.test:443"),
            ("a", "Bearer STAND-IN, STAND-IN"),
            ("b", &basic("me:STAND-IN")),
            ("c", "Basic ?"),
        ];
        assert_eq!(
            prepared("GET", "/?STAND-IN", &headers).unwrap(),
            ["Bearer value, value", &basic("me:value"), "Basic ?"]
        );
    }

    #[test]
    fn a_request_that_names_another_server_anywhere_is_not_passed_on() {
        let ours = ("host", "api.test");
        for headers in [
            &[][..],
            &[("host", "other.test")],
            &[ours, ("host", "other.test")],
            &[("host", "other.test@api.test")],
        ] {
            assert_eq!(prepared("GET", "/", headers), Err(421), "{headers:?}");
        }
        assert_eq!(prepared("GET", "https://other.test/", &[ours]), Err(421));
        assert_eq!(prepared("TRACE", "/", &[ours]), Err(405));
    }
}

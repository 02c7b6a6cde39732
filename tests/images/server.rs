//! A registry and token server on loopback that answer as a test tells them to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use dago_tests::{Lab, Ran};

use crate::fixtures::*;

#[derive(Clone)]
pub struct Request {
    /// As in `GET /v2/`.
    pub line: String,
    headers: BTreeMap<String, String>,
    pub body: String,
    /// How many requests had the same line before.
    pub repeats: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, part: &str) -> bool {
        self.line.contains(part)
    }
}

/// All the bytes of an answer. `headers` end in CRLF each.
pub fn answer(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n");
    [head.as_bytes(), headers.as_bytes(), b"\r\n", body.as_ref()].concat()
}

pub struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `reply` gets each request, with what an open registry that holds the lab's layout would
    /// answer. The connection ends after what it returns.
    pub fn start(lab: &Lab, reply: impl Fn(&Request, Vec<u8>) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, requests) = (listener.local_addr().unwrap().to_string(), Arc::default());
        let (blobs, seen): (_, Arc<Mutex<Vec<Request>>>) =
            (lab.path("layout/blobs"), Arc::clone(&requests));
        let tag = tagged(lab, "one")["digest"].as_str().unwrap().to_owned();
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let bytes = read(&stream).map_or(answer(400, "", ""), |mut request| {
                    let mut seen = seen.lock().unwrap();
                    request.repeats = seen.iter().filter(|one| one.line == request.line).count();
                    seen.push(request.clone());
                    reply(&request, usual(&request, &blobs, &tag))
                });
                let _ = stream.write_all(&bytes);
            }
        });
        Self { address, requests }
    }

    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.requests.lock().unwrap().iter().filter(|one| one.is_for(part)).cloned().collect()
    }

    /// With the lab as the home, and its `bin` in the `PATH`.
    pub fn pull(&self, lab: &Lab) -> Ran {
        let reference = format!("{}/team/tool", self.address);
        lab.bash(&format!("HOME=$PWD PATH=$PWD/bin:$PATH dago image pull {reference} --name tool"))
    }

    /// The same by skopeo, to show that a test asks nothing that it does not do.
    pub fn pull_with_skopeo(&self, lab: &Lab) -> Ran {
        let (from, flags) = (&self.address, "-q --src-tls-verify=false");
        let settings = "HOME=$PWD XDG_RUNTIME_DIR=$PWD PATH=$PWD/bin:$PATH";
        lab.bash(&format!("{settings} skopeo copy {flags} docker://{from}/team/tool dir:copy"))
    }
}

/// `None` for the greeting of TLS.
fn read(stream: &TcpStream) -> Option<Request> {
    let mut input = BufReader::new(stream);
    input.fill_buf().ok()?.first().filter(|first| first.is_ascii_uppercase())?;
    let mut lines =
        input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let line = lines.next()?.rsplit_once(' ')?.0.to_owned();
    let header = |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
    let headers = lines.filter_map(header).collect();
    let mut request = Request { line, headers, body: String::new(), repeats: 0 };
    // Go sends a form in one chunk, and its framing does no harm here.
    while request.header("transfer-encoding") == "chunked" && !request.body.ends_with("\r\n\r\n") {
        input.read_line(&mut request.body).ok().filter(|&length| length > 0)?;
    }
    let length = request.header("content-length").parse().unwrap_or(0);
    input.take(length).read_to_string(&mut request.body).ok()?;
    Some(request)
}

fn usual(request: &Request, blobs: &Path, tag: &str) -> Vec<u8> {
    let file = match request.line.rsplit('/').next().unwrap() {
        "" => return answer(200, "", "{}"),
        "latest" => blobs.join(tag.replace(':', "/")),
        digest => blobs.join(digest.replace(':', "/")),
    };
    let Ok(bytes) = fs::read(file) else { return answer(404, "", "") };
    let start = request.header("range").trim_matches(|c: char| !c.is_ascii_digit());
    match start.parse::<usize>() {
        Ok(start) => {
            let range =
                format!("Content-Range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
            answer(206, &range, &bytes[start..])
        }
        Err(_) => {
            answer(200, "Content-Type: application/vnd.oci.image.manifest.v1+json\r\n", bytes)
        }
    }
}

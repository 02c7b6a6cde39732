//! Stands between a jail and the servers that its secrets are for. It is the one process that has both
//! the jail's requests and the values.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use dago_wire::control::Channel;
use dago_wire::tls::{Server, Setup};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::CONNECTION;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::half_open::HalfOpen;
use crate::{authority, headers};

/// Of a request's or a response's head.
const MAX_HEAD: usize = 128 << 10;
/// Of a response.
const MAX_HEADERS: usize = 1000;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub fn main() -> Result<()> {
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ready = prepare(&channel);
    channel.send(&ready.as_ref().map(drop).map_err(|why| format!("{why:#}")), &[])?;
    let Prepared { runtime, watched, setup, certificates } = ready?;
    let servers = Vec::from_iter(setup.servers.into_iter().map(Arc::new));
    runtime.block_on(async {
        let receive = || match channel.receive::<usize>() {
            Err(error) if error.downcast_ref() == Some(&rustix::io::Errno::AGAIN) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            received => Ok(received),
        };
        loop {
            let received = watched.async_io(Interest::READABLE, receive).await??;
            let Some((index, ends)) = received else { return Ok(()) };
            // With no descriptor to spare, the kernel has closed them.
            if let Ok(ends) = ends.try_into() {
                let acceptor = TlsAcceptor::from(certificates.servers[index].clone());
                tokio::spawn(carry(
                    ends,
                    servers[index].clone(),
                    acceptor,
                    certificates.client.clone().into(),
                ));
            }
        }
    })
}

/// All that the filter would deny to make.
struct Prepared {
    runtime: tokio::runtime::Runtime,
    /// The channel again, only to learn when it has something.
    watched: UnixStream,
    setup: Setup,
    certificates: authority::Certificates,
}

fn prepare(channel: &Channel) -> Result<Prepared> {
    super::give_up_rights()?;
    let ((), files) = channel.receive()?.context("no settings came")?;
    let mut file = File::from(files.into_iter().next().context("no settings came")?);
    file.rewind()?;
    let setup: Setup = serde_json::from_reader(io::BufReader::new(&file))?;
    let certificates =
        authority::make(setup.servers.iter().map(|server| &*server.host), setup.roots.as_deref())?;
    file.set_len(0).and_then(|()| file.write_all_at(certificates.bundle.as_bytes(), 0))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    rustix::io::ioctl_fionbio(channel, true)?;
    let second = channel.as_fd().try_clone_to_owned()?.into();
    let watched = runtime.block_on(async { UnixStream::from_std(second) })?;
    dago_sys::allow_only_memory_and_given_sockets()?;
    Ok(Prepared { runtime, watched, setup, certificates })
}

/// One connection of the jail's, with one to the server. Neither end blocks.
async fn carry(
    [inner, outer]: [OwnedFd; 2],
    server: Arc<Server>,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
) -> Result<()> {
    let (inner, outer) = (UnixStream::from_std(inner.into())?, TcpStream::from_std(outer.into())?);
    let (inner, outward) =
        tokio::join!(acceptor.accept(inner), greet(outer, &server.host, connector));
    let (sender, link) = outward.map_or_else(
        |why| (Err(format!("{why:#}")), None),
        |(sender, link)| (Ok(sender), Some(link)),
    );
    let sender = &Mutex::new(sender);
    let service = hyper::service::service_fn(|request| answer(request, &server, sender));
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD);
    let mut serving =
        std::pin::pin!(builder.serve_connection(TokioIo::new(inner?), service).with_upgrades());
    let Some(link) = link else { return Ok(serving.await?) };
    tokio::select! {
        served = &mut serving => Ok(served?),
        // The server has closed, and so do we once the response that is under way has passed.
        _ = link => {
            serving.as_mut().graceful_shutdown();
            Ok(serving.await?)
        }
    }
}

/// Returns the task that lasts as long as the connection too.
async fn greet(
    outer: TcpStream,
    host: &str,
    connector: TlsConnector,
) -> Result<(SendRequest<Incoming>, JoinHandle<()>)> {
    let stream = match connector.connect(host.to_owned().try_into()?, HalfOpen(outer)).await {
        Err(why)
            if matches!(
                why.get_ref().and_then(|inner| inner.downcast_ref()),
                Some(rustls::Error::InvalidCertificate(_))
            ) =>
        {
            ensure!(
                !why.to_string().contains("CaUsedAsEndEntity"),
                "{host} does not get the secret: its own certificate is marked as an authority's; make \
                 that anew with `-addext basicConstraints=CA:FALSE`"
            );
            bail!(
                "{host} does not get the secret: {why}; if it has an authority of its own, name that \
             in SSL_CERT_FILE where DAGO runs, or as `ca_file` in host.toml"
            )
        }
        connected => connected.with_context(|| format!("can't speak TLS with {host}"))?,
    };
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (sender, link) = builder
        .preserve_header_case(true)
        .max_buf_size(MAX_HEAD)
        .max_headers(MAX_HEADERS)
        .handshake(TokioIo::new(stream))
        .await?;
    Ok((sender, tokio::spawn(async { drop(link.with_upgrades().await) })))
}

async fn answer(
    mut request: Request<Incoming>,
    server: &Server,
    sender: &Mutex<Result<SendRequest<Incoming>, String>>,
) -> Result<Reply, Infallible> {
    let pass = async {
        headers::prepare(&mut request, server)?;
        let mut sender = sender.lock().await;
        let sender = sender.as_mut().map_err(|why| (StatusCode::BAD_GATEWAY, why.clone()))?;
        let failed =
            |why| (StatusCode::BAD_GATEWAY, format!("{} has not answered: {why}", server.host));
        sender.ready().await.map_err(failed)?;
        let inner = hyper::upgrade::on(&mut request);
        let mut response = sender.send_request(request).await.map_err(failed)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(join(inner, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    };
    Ok(pass.await.unwrap_or_else(|(status, why): (StatusCode, String)| {
        let mut refusal = Response::new(Either::Right(format!("dago: {why}\n").into()));
        *refusal.status_mut() = status;
        refusal.headers_mut().insert(CONNECTION, hyper::header::HeaderValue::from_static("close"));
        refusal
    }))
}

/// What follows a WebSocket's opening passes as it is.
async fn join(inner: OnUpgrade, outer: OnUpgrade) -> Result<()> {
    let [(mut from_jail, mut to_jail), (mut from_server, mut to_server)] =
        [inner.await?, outer.await?].map(|end| tokio::io::split(TokioIo::new(end)));
    let outward = async {
        tokio::io::copy(&mut from_jail, &mut to_server).await?;
        to_server.shutdown().await?;
        std::future::pending::<io::Result<u64>>().await
    };
    // No write tells that the server has gone, so its end is the end of both directions.
    tokio::select! {
        failed = outward => failed?,
        passed = tokio::io::copy(&mut from_server, &mut to_jail) => passed?,
    };
    Ok(to_jail.shutdown().await?)
}

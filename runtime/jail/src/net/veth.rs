//! The veth between the jail and its gateway, and the rules that route only allowed ports over it.
//!
//! The rules make a denial instant. They are not the barrier, since a socket bound to the device
//! skips them: the barrier is that the gateway has no other link and no other listener.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use nix::sched::{CloneFlags, setns, unshare};
use rtnetlink::packet_route::IpProtocol;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute, State};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RulePortRange};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use super::{AGENT, FIRST_ASKED, GATEWAY};

/// One end of the veth.
struct End {
    index: u32,
    mac: [u8; 6],
    address: Ipv4Addr,
}

const INSIDE: End = End { index: 10, mac: [2, 0, 0, 0, 0, 2], address: AGENT };
const OUTSIDE: End = End { index: 11, mac: [2, 0, 0, 0, 0, 1], address: GATEWAY };
/// A /15.
const ALL_NAMES: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const MTU: u32 = 65_535;

/// Returns the gateway's `listeners`, which are all that keeps it alive. The jail gets a route to each
/// of the `endpoints`, and to every name's address at the ports of patterns.
pub(super) fn connect(
    listeners: &[SocketAddrV4],
    endpoints: &[SocketAddrV4],
    pattern_numbers: &BTreeSet<u16>,
) -> Result<Vec<OwnedFd>> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let jail = File::open("/proc/self/ns/net")?;
        let inside = open_namespace()?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        let outside = open_namespace()?;

        add_veth(&outside, &jail).await.context("can't make a veth; is the module veth loaded?")?;
        configure(&outside, &OUTSIDE, &INSIDE).await?;
        configure(&inside, &INSIDE, &OUTSIDE).await?;
        let addresses: BTreeSet<_> = endpoints.iter().map(|endpoint| *endpoint.ip()).collect();
        for address in addresses.into_iter().filter(|&address| address != GATEWAY) {
            outside.address().add(OUTSIDE.index, address.into(), 32).execute().await?;
        }
        if !pattern_numbers.is_empty() {
            let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(FIRST_ASKED, 16);
            let route = route
                .output_interface(OUTSIDE.index)
                .kind(RouteType::Local)
                .scope(RouteScope::Host);
            outside
                .route()
                .add(route.table_id(libc::RT_TABLE_LOCAL.into()).build())
                .execute()
                .await?;
        }
        let listeners = listeners.iter().map(super::listen).collect();
        let wide = pattern_numbers.iter().map(|&number| (SocketAddrV4::new(ALL_NAMES, number), 15));
        add_routes(&inside, endpoints.iter().map(|&one| (one, 32)).chain(wide)).await?;
        wait_until_up(&outside, &OUTSIDE).await?;
        wait_until_up(&inside, &INSIDE).await?;
        setns(&jail, CloneFlags::CLONE_NEWNET)?;
        listeners
    })
}

/// A handle on the current network namespace, which stays valid after we leave it.
fn open_namespace() -> Result<Handle> {
    // The veth carries no IPv6. With it off, the link adds nothing to the host's neighbour table.
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn add_veth(outside: &Handle, jail: &File) -> Result<()> {
    // Left to itself the kernel makes a queue for each CPU.
    let one_queue = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
    let peer = LinkUnspec::new_with_name("eth0").index(INSIDE.index).address(INSIDE.mac.into());
    let mut peer = peer.mtu(MTU).setns_by_fd(jail.as_raw_fd()).build();
    peer.attributes.extend(one_queue.clone());
    let link = LinkVeth::new("jail", "eth0").index(OUTSIDE.index).address(OUTSIDE.mac.into());
    let mut link = link.mtu(MTU).set_info_data(InfoData::Veth(InfoVeth::Peer(peer))).build();
    link.attributes.extend(one_queue);
    Ok(outside.link().add(link).execute().await?)
}

async fn configure(handle: &Handle, end: &End, other: &End) -> Result<()> {
    handle.link().set(LinkUnspec::new_with_index(end.index).up().build()).execute().await?;
    handle.address().add(end.index, end.address.into(), 30).execute().await?;
    // A permanent entry needs no ARP, and does not count toward the machine's small table.
    let neighbour = handle.neighbours().add(end.index, other.address.into());
    Ok(neighbour.link_layer_address(&other.mac).execute().await?)
}

/// Each of `endpoints` comes with the length of its prefix.
async fn add_routes(
    inside: &Handle,
    endpoints: impl Iterator<Item = (SocketAddrV4, u8)>,
) -> Result<()> {
    let default = RouteMessageBuilder::<Ipv4Addr>::new().gateway(GATEWAY).build();
    inside.route().add(default).execute().await?;
    for (endpoint, length) in endpoints {
        let rule = inside.rule().add().v4().priority(10).action(RuleAction::ToTable);
        let mut rule = rule.destination_prefix(*endpoint.ip(), length);
        let port = RulePortRange { start: endpoint.port(), end: endpoint.port() };
        let tcp = RuleAttribute::IpProtocol(IpProtocol::Tcp);
        rule.message_mut().attributes.extend([tcp, RuleAttribute::DestinationPortRange(port)]);
        rule.execute().await?;
    }
    Ok(inside.rule().add().v4().priority(20).action(RuleAction::Prohibit).execute().await?)
}

/// A packet sent before this is dropped, and its connection stalls for a second.
async fn wait_until_up(handle: &Handle, end: &End) -> Result<()> {
    let start = Instant::now();
    loop {
        let link = handle.link().get().match_index(end.index).execute().try_next().await?;
        if link.is_some_and(|link| link.attributes.contains(&LinkAttribute::OperState(State::Up))) {
            return Ok(());
        }
        ensure!(start.elapsed() < Duration::from_secs(30), "the veth did not come up");
        std::thread::sleep(Duration::from_micros(100));
    }
}

//! A way to hold agents at a point of their code, and to hear what they say there.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct State {
    is_open: bool,
    held: Vec<TcpStream>,
    heard: Vec<String>,
}

/// A listener on loopback that keeps each caller waiting until it is opened.
pub struct Gate {
    port: u16,
    state: Arc<Mutex<State>>,
}

impl Default for Gate {
    fn default() -> Self {
        Self::new()
    }
}

impl Gate {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let gate = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = gate.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(Ok(line)) = BufReader::new(&stream).lines().next() else { continue };
                let mut state = state.lock().unwrap();
                state.heard.push(line);
                if !state.is_open {
                    state.held.push(stream);
                }
            }
        });
        gate
    }

    pub fn port(&self) -> String {
        self.port.to_string()
    }

    /// The line of a tier that lets agents reach it.
    pub fn tier(&self) -> String {
        format!("ports = ['{}']", self.port)
    }

    /// Bash that says the agent's ID and hop, and waits.
    pub fn wait(&self) -> String {
        format!("{{ echo $DAGO_ID $DAGO_HOP >&9; cat <&9; }} 9<>/dev/tcp/host/{}", self.port)
    }

    pub fn open(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_open = true;
        state.held.clear();
    }

    /// What the callers have said, in order.
    pub fn heard(&self) -> Vec<String> {
        self.state.lock().unwrap().heard.clone()
    }

    #[track_caller]
    pub fn await_callers(&self, count: usize) {
        crate::until(&format!("{count} came to the gate"), || self.heard().len() >= count);
    }
}

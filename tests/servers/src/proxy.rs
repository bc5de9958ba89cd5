//! A loopback proxy in front of a server, which can delay or hold back what the server sends.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::Redis;

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// Connections that have subscribed.
    Notices,
    /// All others.
    Replies,
}

struct Connection {
    client: TcpStream,
    has_subscribed: AtomicBool,
    is_held: AtomicBool,
    bytes_a_second: AtomicU32,
}

impl Connection {
    fn carry(&self, bytes: &[u8]) {
        let time =
            Duration::from_secs(bytes.len() as u64).checked_div(self.bytes_a_second.load(SeqCst));
        thread::sleep(time.unwrap_or_default());
    }
}

type Connections = Arc<Mutex<Vec<Arc<Connection>>>>;

pub struct Proxy {
    pub port: u16,
    connections: Connections,
    target: Arc<AtomicU16>,
}

impl Proxy {
    pub fn to(server: &Redis) -> Self {
        Self::with_delay(server, Duration::ZERO)
    }

    /// All that the server sends comes `delay` later.
    pub fn with_delay(server: &Redis, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let port = listener.local_addr().expect("an address").port();
        let target = Arc::new(AtomicU16::new(server.port.number));
        let current = target.clone();
        let connections = Connections::default();
        let all = Arc::downgrade(&connections);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(all) = all.upgrade() else { return };
                if let Ok(server) = TcpStream::connect(("127.0.0.1", current.load(SeqCst))) {
                    all.lock().expect("not poisoned").push(join(client, server, delay));
                }
            }
        });
        Self { port, connections, target }
    }

    /// New connections go to `server`, as after a hosted service's failover.
    pub fn redirect(&self, server: &Redis) {
        self.target.store(server.port.number, SeqCst);
    }

    /// Each connection that is open now carries only this much a second, each way.
    pub fn throttle(&self, bytes: u32) {
        self.each(Traffic::Replies, |connection| connection.bytes_a_second.store(bytes, SeqCst));
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The connections that are open now go silent, but stay open.
    pub fn hold(&self, traffic: Traffic) {
        self.each(traffic, |connection| connection.is_held.store(true, SeqCst));
    }

    pub fn release(&self, traffic: Traffic) {
        self.each(traffic, |connection| connection.is_held.store(false, SeqCst));
    }

    /// Closes them, and loses what was held.
    pub fn cut(&self, traffic: Traffic) {
        self.each(traffic, |connection| _ = connection.client.shutdown(Shutdown::Both));
        self.release(traffic);
    }

    fn each(&self, traffic: Traffic, action: impl Fn(&Connection)) {
        let connections = self.connections.lock().expect("not poisoned");
        let matching = connections
            .iter()
            .filter(|c| c.has_subscribed.load(SeqCst) == (traffic == Traffic::Notices));
        matching.for_each(|connection| action(connection));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut(Traffic::Notices);
        self.cut(Traffic::Replies);
    }
}

fn join(client: TcpStream, server: TcpStream, delay: Duration) -> Arc<Connection> {
    let connection = Arc::new(Connection {
        client,
        has_subscribed: false.into(),
        is_held: false.into(),
        bytes_a_second: 0.into(),
    });
    let (up, down, server) = (connection.clone(), connection.clone(), Arc::new(server));
    let from_server = server.clone();
    thread::spawn(move || {
        copy(&up.client, &server, Duration::ZERO, |bytes| {
            up.carry(bytes);
            up.has_subscribed.fetch_or(bytes.windows(9).any(|word| word == b"SUBSCRIBE"), SeqCst);
        });
    });
    thread::spawn(move || {
        copy(&from_server, &down.client, delay, |bytes| {
            down.carry(bytes);
            while down.is_held.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
        });
    });
    connection
}

fn copy(from: &TcpStream, mut to: &TcpStream, delay: Duration, before_each: impl Fn(&[u8])) {
    let ((sender, chunks), _) = (mpsc::channel(), to.set_nodelay(true));
    thread::scope(|threads| {
        threads.spawn(move || {
            let (mut from, mut buffer) = (from, vec![0; 64 << 10]);
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                let _ = sender.send((Instant::now() + delay, buffer[..len].to_vec()));
            }
        });
        for (due, chunk) in chunks {
            thread::sleep(due - Instant::now());
            before_each(&chunk);
            if to.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    });
}

//! Loopback ports that stay one test's own.

use std::fmt;
use std::net::{TcpListener, UdpSocket};

/// A Cluster node also listens this far above its port.
const BUS_OFFSET: u16 = 10_000;

/// A free TCP port. While it lives, no other `Port` gets its number, in any process: a cache whose
/// server is down must not find another test's there.
pub struct Port {
    pub number: u16,
    _same_number: UdpSocket,
}

impl Port {
    /// It is below the range of outgoing connections, so that none takes it during a restart.
    pub fn reserve() -> Self {
        let is_free = |number: u16| TcpListener::bind(("127.0.0.1", number)).is_ok();
        let reserve = |number: u16| {
            let _same_number = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            (is_free(number) && is_free(number + BUS_OFFSET))
                .then_some(Self { number, _same_number })
        };
        let mut numbers = std::iter::repeat_with(|| fastrand::u16(10_000..20_000));
        numbers.find_map(reserve).expect("the numbers never end")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use crate::Redis;

    #[test]
    fn a_killed_server_keeps_its_port() {
        let [first, second] = [(); 2].map(|()| {
            fastrand::seed(1);
            let mut redis = Redis::start();
            redis.kill();
            redis
        });
        assert_ne!(first.url(), second.url());
    }
}

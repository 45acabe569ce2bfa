use std::io::Write;

use super::*;

#[test]
fn connections_that_stay_silent_or_stop_half_way_hold_up_no_rank() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let launch = |rank| Launch {
        local_size: 1,
        rank,
        size: 2,
        local_rank: None,
        host: None,
        port,
        job: 7,
        is_unnamed: false,
        size_variable: "WORLD_SIZE",
    };
    // Waiting out each stranger in turn would take over a minute.
    let timeout = Duration::from_secs(20);
    thread::scope(|scope| {
        let first = scope.spawn(|| rendezvous(&launch(0), timeout));
        let connect = || loop {
            match TcpStream::connect(("127.0.0.1", port)) {
                Ok(connection) => break connection,
                Err(cause) => assert!(!first.is_finished(), "rank 0 does not listen: {cause}"),
            }
            thread::sleep(POLL);
        };
        let strangers = [(); 40].map(|()| connect());
        strangers.iter().step_by(2).for_each(|mut connection| connection.write_all(&[0, 0x1d, 0xb7]).unwrap());
        let second = rendezvous(&launch(1), timeout).unwrap();
        let first = first.join().unwrap().unwrap();
        assert_eq!(first.control[0].peer_addr().unwrap(), second.control[0].local_addr().unwrap());
        assert_eq!(first.data[0].peer_addr().unwrap(), second.data[0].local_addr().unwrap());
    });
}

//! Packets for tests, between one client and one service.

use quickmatch_byway::{Direction, MAX_PACKET, Packet};

pub struct Sample {
    direction: Direction,
    room: Vec<u8>,
    len: usize,
}

impl Sample {
    pub fn tcp(direction: Direction, seq: u32, ack: u32, flags: u8, payload: &[u8]) -> Self {
        let rest = [0x50, flags, 1, 0, 0, 0, 0, 0];
        Self::new(direction, 6, &[&seq.to_be_bytes(), &ack.to_be_bytes(), &rest, payload])
    }

    pub fn udp(direction: Direction, payload: &[u8]) -> Self {
        Self::new(direction, 17, &[&(8 + payload.len() as u16).to_be_bytes(), &[0, 0], payload])
    }

    /// `rest` follows the ports.
    pub fn new(direction: Direction, protocol: u8, rest: &[&[u8]]) -> Self {
        let mut room = vec![0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0];
        room.extend(match direction {
            Direction::ToVm => [192, 0, 2, 1, 10, 0, 0, 5, 0x13, 0x88, 0, 80],
            Direction::ToNet => [10, 0, 0, 5, 192, 0, 2, 1, 0, 80, 0x13, 0x88],
        });
        room.extend(rest.concat());
        let len = room.len();
        room[2..4].copy_from_slice(&(len as u16).to_be_bytes());
        room.resize(MAX_PACKET, 0);
        Self { direction, room, len }
    }

    #[cfg(test)]
    pub fn client_port(mut self, port: u16) -> Self {
        self.room[20 + 2 * self.direction as usize..][..2].copy_from_slice(&port.to_be_bytes());
        self
    }

    pub fn packet(&mut self) -> Packet<'_> {
        Packet::new(self.direction, &mut self.room, self.len).unwrap()
    }
}

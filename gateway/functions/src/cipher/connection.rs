//! One connection, after its SYNs.
//!
//! Places count from each direction's first byte of data. So a nonce lies at -16 to -1 on the
//! network, and the VM has a SYN at -1.

use quickmatch_byway::{Error, Packet, Tcp, Verdict};

use super::keystream::{Keystream, NONCE};
use crate::flows::position;

pub struct Connection {
    client: Side,
    vm: Side,
    /// How much of the client's nonce is still to come.
    missing: usize,
    /// The VM's nonce has gone out.
    announced: bool,
    /// The client has acknowledged something, so its address is its own.
    proven: bool,
    /// How far the VM has sent.
    sent: i64,
}

/// What one end sends.
struct Side {
    origin: u32,
    nonce: [u8; NONCE],
    /// How far the other end has acknowledged.
    acknowledged: i64,
    ended: bool,
}

impl Connection {
    pub fn new(syn_ack: Tcp, nonce: [u8; NONCE]) -> Self {
        let side = |origin, nonce| Side { origin, nonce, acknowledged: 0, ended: false };
        let (client, vm) =
            (side(syn_ack.ack, [0; NONCE]), side(syn_ack.seq.wrapping_add(1), nonce));
        Self { client, vm, missing: NONCE, announced: false, proven: false, sent: 0 }
    }

    /// Whether this repeats its SYN-ACK. A VM that was restored can give a new connection the same
    /// numbers, so a nonce that has been used is never kept.
    pub fn is_opened_by(&self, syn_ack: Tcp) -> bool {
        (syn_ack.ack, syn_ack.seq.wrapping_add(1)) == (self.client.origin, self.vm.origin)
            && self.sent == 0
            && !self.vm.ended
    }

    pub fn is_established(&self) -> bool {
        self.proven && !(self.client.ended && self.vm.ended)
    }

    /// Converts a segment of the client's.
    pub fn decrypt(
        &mut self,
        keystream: &Keystream,
        packet: &mut Packet<'_>,
        tcp: &mut Tcp,
    ) -> Result<Verdict, Error> {
        let at = position(tcp.seq, self.client.origin, self.client.acknowledged);
        let ack = position(tcp.ack, self.vm.origin, self.sent);
        if tcp.has(Tcp::ACK) && (-(NONCE as i64)..=self.sent).contains(&ack) {
            tcp.ack = tcp.ack.wrapping_add(ack.min(0).unsigned_abs() as u32);
            self.vm.acknowledged = self.vm.acknowledged.max(ack);
            self.proven = true;
            self.client.ended |= tcp.has(Tcp::FIN);
        }
        if tcp.has(Tcp::RST) && at == self.client.acknowledged {
            (self.client.ended, self.vm.ended) = (true, true);
        }

        let len = packet.payload().len();
        if self.missing > 0 && (len > 0 || tcp.has(Tcp::FIN)) {
            // Nothing after a gap in the nonce can be read, and it will be sent again.
            let Ok(known) = usize::try_from(-(self.missing as i64) - at) else {
                return Ok(Verdict::Drop);
            };
            let new = packet.payload().get(known..).unwrap_or_default();
            let new = &new[..new.len().min(self.missing)];
            self.client.nonce[NONCE - self.missing..][..new.len()].copy_from_slice(new);
            self.missing -= new.len();
        }

        let hidden = (-at).clamp(0, len as i64) as usize;
        if len > 0 && hidden == len && !tcp.has(Tcp::FIN) {
            // The client may wait for these to be acknowledged. A byte in the SYN's place is
            // discarded by the VM, and has it do so.
            tcp.seq = self.client.origin.wrapping_sub(1);
            packet.set_payload_len(1)?;
            packet.payload_mut()?.fill(0);
            return Ok(Verdict::Pass);
        }
        if hidden > 0 {
            packet.payload_mut()?.copy_within(hidden.., 0);
            packet.set_payload_len(len - hidden)?;
        }
        tcp.seq = tcp.seq.wrapping_add((hidden + self.missing) as u32);
        keystream.apply(self.client.nonce, at.max(0) as u64, packet.payload_mut()?);
        Ok(Verdict::Pass)
    }

    /// Converts a segment of the VM's.
    pub fn encrypt(
        &mut self,
        keystream: &Keystream,
        packet: &mut Packet<'_>,
        tcp: &mut Tcp,
    ) -> Result<Verdict, Error> {
        if tcp.has(Tcp::RST) {
            (self.client.ended, self.vm.ended) = (true, true);
        } else if tcp.has(Tcp::ACK) {
            let ack = position(tcp.ack, self.client.origin, self.client.acknowledged);
            self.client.acknowledged = self.client.acknowledged.max(ack);
            tcp.ack = tcp.ack.wrapping_sub(self.missing as u32);
        }

        let (at, ends) = (position(tcp.seq, self.vm.origin, self.sent), tcp.has(Tcp::FIN));
        // A keep-alive may put a dummy byte in a used place, which would show the keystream there.
        if at < 0 || packet.payload().len() == 1 && at < self.vm.acknowledged {
            packet.set_payload_len(0)?;
            tcp.seq = tcp.seq.wrapping_add(u32::from(ends && at >= 0));
        }
        let len = packet.payload().len();
        keystream.apply(self.vm.nonce, at.max(0) as u64, packet.payload_mut()?);
        if len > 0 || ends {
            self.sent = self.sent.max(at + len as i64 + i64::from(ends));
            self.vm.ended |= ends;
        }

        // The nonce rides with the first byte, so the VM's retransmissions deliver it too.
        if tcp.seq == self.vm.origin && (len > 0 || ends) {
            match packet.set_payload_len(NONCE + len) {
                Err(Error::TooLong) => return Ok(Verdict::Drop),
                other => other?,
            }
            let payload = packet.payload_mut()?;
            payload.copy_within(..len, NONCE);
            payload[..NONCE].copy_from_slice(&self.vm.nonce);
            tcp.seq = tcp.seq.wrapping_sub(NONCE as u32);
            self.announced = true;
        } else if at <= 0 && !self.announced {
            tcp.seq = tcp.seq.wrapping_sub(NONCE as u32);
        }
        Ok(Verdict::Pass)
    }
}

//! An address for each function that has been named, and the part of DNS that tells of them.
//!
//! The addresses mean nothing outside this guest, so they stay good in every clone of it.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::net::{IpAddr, Ipv4Addr};

use quickmatch_abi::shm::MAX_NAME;

use crate::{Errno, Result};

/// A function is `[QUALIFIER.]NAME[.function.ACCOUNT]` under this.
const ZONE: [&str; 2] = ["quickmatch", "internal"];

const FIRST: u32 = Ipv4Addr::new(169, 254, 64, 1).to_bits();
const MAX_NAMES: usize = 4094;

const HEADER: usize = 12;
const A: u16 = 1;
const PTR: u16 = 12;

#[derive(Default)]
pub struct Names(RefCell<Vec<Rc<str>>>);

impl Names {
    pub fn address(&self, name: &[u8]) -> Result<Ipv4Addr> {
        let is_fit = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_:$".contains(byte);
        let is_name = (1..=MAX_NAME).contains(&name.len()) && name.iter().all(is_fit);
        let name = str::from_utf8(name).ok().filter(|_| is_name).ok_or(Errno::EINVAL)?;
        let mut names = self.0.borrow_mut();
        let index = names.iter().position(|it| **it == *name).unwrap_or(names.len());
        match index {
            MAX_NAMES => return Err(Errno::ENOSPC),
            _ if index == names.len() => names.push(name.into()),
            _ => {}
        }
        Ok((FIRST + index as u32).into())
    }

    pub fn name(&self, address: IpAddr) -> Option<Rc<str>> {
        let IpAddr::V4(address) = address else { return None };
        self.0.borrow().get(address.to_bits().checked_sub(FIRST)? as usize).cloned()
    }

    /// The answer to a DNS query, if it is about a function. Whether that exists shows on connecting.
    pub fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let (mut labels, mut rest) = (Vec::new(), query.get(HEADER..)?);
        while let (&len @ 1.., after) = rest.split_first()? {
            let (label, after) = after.split_at_checked(len.into())?;
            labels.push(str::from_utf8(label).ok()?);
            rest = after;
        }
        let [_, high, low, _, _] = *rest.first_chunk()?;
        let is_zone =
            |zone: [&str; 2]| zone.iter().zip(ZONE).all(|(a, b)| a.eq_ignore_ascii_case(b));
        let address =
            |name: &str| self.address(name.as_bytes()).ok().map(|it| (A, it.octets().into()));
        let found: Option<(u16, Vec<u8>)> = match labels[..] {
            [ref own @ .., a, b] if is_zone([a, b]) => match own {
                [_] | [_, _] | [_, "function", _] | [_, _, "function", _] => {
                    address(&Vec::from_iter(own.iter().rev().copied()).join(":"))
                }
                _ => None,
            },
            [d, c, b, a, "in-addr", "arpa"] => {
                let name = self.name([a, b, c, d].join(".").parse().ok()?)?;
                let labels = name.rsplit(':').chain(ZONE).chain([""]);
                let spelt = String::from_iter(
                    labels.map(|it| format!("{}{it}", char::from(it.len() as u8))),
                );
                name.split(':').all(|it| (1..64).contains(&it.len())).then(|| (PTR, spelt.into()))
            }
            _ => return None,
        };
        let status = if found.is_some() { 0 } else { 3 };
        let record = found.filter(|it| it.0 == u16::from_be_bytes([high, low]));
        // An authoritative response, which repeats the question.
        let counts = [0, 1, 0, record.is_some().into(), 0, 0, 0, 0];
        let question = &query[HEADER..query.len() - rest.len() + 5];
        let mut answer = [&query[..2], &[0x85, 0x80 | status], &counts, question].concat();
        if let Some((_, data)) = record {
            answer.extend([
                0xc0,
                HEADER as u8,
                high,
                low,
                0,
                1,
                0,
                0,
                0xff,
                0xff,
                0,
                data.len() as u8,
            ]);
            answer.extend(data);
        }
        Some(answer)
    }
}

/// A DNS query for the records of one kind.
#[cfg(any(test, feature = "fuzz"))]
pub fn query(name: &str, kind: u8) -> Vec<u8> {
    let labels = name.split('.').flat_map(|it| [&[it.len() as u8], it.as_bytes()].concat());
    [0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
        .into_iter()
        .chain(labels)
        .chain([0, 0, kind, 0, 1])
        .collect()
}

//! What a vCPU says of itself, and whether a saved guest can go on with it.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};

use crate::host::{Attempt, HostError};

/// In leaf 0x8000_0001, AMD's virtualisation.
pub const SVM: u32 = 1 << 2;

const PKU: u32 = 1 << 3;
const VMX: u32 = 1 << 5;
const SHADOW_STACKS: u32 = 1 << 7;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MULTI_THREADED: u32 = 1 << 28;

const REGISTERS: [&str; 4] = ["eax", "ebx", "ecx", "edx"];

/// The words whose bits a guest reads once and then relies on: leaf, subleaf and register.
const FEATURE_WORDS: [(u32, u32, u8); 11] = [
    (1, 0, 2),
    (1, 0, 3),
    (7, 0, 1),
    (7, 0, 2),
    (7, 0, 3),
    (7, 1, 0),
    (0xd, 0, 0),
    (0xd, 1, 0),
    (0x8000_0001, 0, 2),
    (0x8000_0001, 0, 3),
    (0x8000_0008, 0, 1),
];

/// The features in which servers most often differ, by their word and bit.
const NAMES: [((u32, u32, u8), u32, &str); 12] = [
    ((1, 0, 2), 25, "aes"),
    ((1, 0, 2), 28, "avx"),
    ((7, 0, 1), 5, "avx2"),
    ((7, 0, 1), 10, "invpcid"),
    ((7, 0, 1), 11, "rtm"),
    ((7, 0, 1), 16, "avx512f"),
    ((7, 0, 1), 29, "sha_ni"),
    ((7, 0, 2), 3, "pku"),
    ((7, 0, 2), 9, "vaes"),
    ((7, 0, 2), 11, "avx512_vnni"),
    ((7, 0, 2), 16, "la57"),
    ((0xd, 1, 0), 3, "xsaves"),
];

/// How vCPUs are grouped. Those beyond the first package fill further ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    pub cpus: u8,
    /// Whether each core has two of them.
    pub smt: bool,
}

impl Package {
    /// With a package each, the first vCPU can be made before their number is known.
    pub const SINGLE: Self = Self { cpus: 1, smt: false };
}

/// What KVM supports, less the means to run guests of one's own, and what a saved state would lose.
fn supported(kvm: &Kvm) -> Result<CpuId, HostError> {
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).to("read CPUID")?;
    let deadline = if kvm.check_extension(Cap::TscDeadlineTimer) { TSC_DEADLINE } else { 0 };
    for leaf in cpuid.as_mut_slice() {
        match leaf.function {
            1 => leaf.ecx = leaf.ecx & !VMX | HYPERVISOR | deadline,
            // Their pointer is neither a register nor an MSR of those that are saved.
            7 if leaf.index == 0 => leaf.ecx &= !SHADOW_STACKS,
            0xa => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            0x8000_0001 => leaf.ecx &= !SVM,
            _ => {}
        }
    }
    Ok(cpuid)
}

/// Whether guests have protection keys. KVM offers them only where the CPU has them, and walks the
/// guest's page tables itself.
pub fn has_keys() -> bool {
    let cpuid = Kvm::new().ok().and_then(|kvm| supported(&kvm).ok());
    let is_it =
        |leaf: &kvm_cpuid_entry2| (leaf.function, leaf.index) == (7, 0) && leaf.ecx & PKU != 0;
    cpuid.is_some_and(|cpuid| cpuid.as_slice().iter().any(is_it))
}

/// The leaves of the vCPU whose APIC has `id`.
pub fn describe(kvm: &Kvm, id: u8, package: Package) -> Result<CpuId, HostError> {
    let (id, cpus) = (u32::from(id), u32::from(package.cpus));
    let threads = if package.smt { cpus.min(2) } else { 1 };
    let ids = cpus.next_power_of_two();
    let mut cpuid = supported(kvm)?;
    cpuid.retain(|leaf| !matches!(leaf.function, 0xb | 0x1f | 0x8000_0026));
    for leaf in cpuid.as_mut_slice() {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | ids << 16 | id << 24;
                leaf.edx = leaf.edx & !MULTI_THREADED | if cpus > 1 { MULTI_THREADED } else { 0 };
            }
            // Caches: a package shares the third level, and a core the others.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { ids } else { threads };
                let cores = if leaf.function == 4 { ids / threads } else { 1 };
                leaf.eax = leaf.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            0x8000_0008 => leaf.ecx = ids.ilog2() << 12 | (cpus - 1),
            0x8000_001e => {
                (leaf.eax, leaf.ebx, leaf.ecx) = (id, (threads - 1) << 8 | (id / threads), 0);
            }
            _ => {}
        }
    }
    for (index, ids, count) in [(0, threads, threads), (1, ids, cpus)] {
        let level = kvm_cpuid_entry2 {
            function: 0xb,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: ids.ilog2(),
            ebx: count,
            ecx: (index + 1) << 8 | index,
            edx: id,
            ..Default::default()
        };
        cpuid.push(level).map_err(std::io::Error::other).to("describe the vCPUs")?;
    }
    Ok(cpuid)
}

/// What a guest may have come to rely on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Features {
    pub vendor: [u8; 12],
    pub words: Vec<((u32, u32, u8), u32)>,
}

impl Features {
    pub(super) fn of(kvm: &Kvm) -> Result<Self, HostError> {
        let cpuid = supported(kvm)?;
        let word = |(function, index, register): (u32, u32, u8)| {
            let leaf =
                cpuid.as_slice().iter().find(|it| (it.function, it.index) == (function, index));
            leaf.map_or(0, |it| [it.eax, it.ebx, it.ecx, it.edx][usize::from(register)])
        };
        let vendor = [1, 3, 2].map(|register| word((0, 0, register)).to_le_bytes());
        Ok(Self {
            vendor: std::array::from_fn(|index| vendor.as_flattened()[index]),
            words: FEATURE_WORDS.map(|place| (place, word(place))).into(),
        })
    }

    /// Names the first few things that `saved` has and these lack.
    pub fn lack(&self, saved: &Self) -> Vec<String> {
        if self.vendor != saved.vendor {
            return vec![format!("the vendor {}", saved.vendor.escape_ascii())];
        }
        let missing = saved.words.iter().flat_map(|&(place, wanted)| {
            let had = self.words.iter().find(|it| it.0 == place).map_or(0, |it| it.1);
            (0..32).filter(move |bit| (wanted & !had) >> bit & 1 == 1).map(move |bit| (place, bit))
        });
        let name = |(place @ (leaf, subleaf, register), bit)| match NAMES
            .iter()
            .find(|it| (it.0, it.1) == (place, bit))
        {
            Some((.., name)) => (*name).to_owned(),
            None => {
                let register = REGISTERS[usize::from(register) % REGISTERS.len()];
                format!("CPUID {leaf:#x}.{subleaf}:{register} bit {bit}")
            }
        };
        missing.take(8).map(name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_guest_is_offered_what_its_saved_state_would_lose() {
        let words = Features::of(&Kvm::new().unwrap()).unwrap().words;
        for (place, bit) in
            [((1, 0, 2), 5), ((7, 0, 2), 7), ((0x8000_0001, 0, 2), 2), ((0xd, 0, 0), 18)]
        {
            let (_, word) = words.iter().find(|it| it.0 == place).unwrap();
            assert_eq!(word >> bit & 1, 0, "{place:x?}");
        }
    }
}

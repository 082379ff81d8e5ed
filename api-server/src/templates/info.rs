//! A template, as callers see it.

use quickmatch_mmtemplate::PAGE_SIZE;
use quickmatch_snapshotd::{Listed, Manifest, Name, Part, Template};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Details, Origin};
use crate::vms::Flavour;

/// A template. If it cannot be used, it has only `name` and `error`.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Template)]
pub struct TemplateInfo {
    name: String,
    kind: Option<TemplateKind>,
    memory_mib: Option<u32>,
    vcpus: Option<u8>,
    #[schema(format = DateTime)]
    created_at: Option<String>,
    /// The tier in which a lazy pull left its pages.
    lender: Option<String>,
    /// Absent unless its RAM is in the memory pools.
    pages: Option<Pages>,
    /// What its owner should know.
    note: Option<String>,
    error: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum TemplateKind {
    Linux,
    Unikernel,
    Function,
    /// An import, whose state is opaque.
    Firecracker,
}

/// How a template's RAM lies in its domain's pool, in pages of 4 KiB.
#[derive(Serialize, ToSchema)]
struct Pages {
    /// Those that the pool had already.
    shared: u64,
    /// Those that it added.
    own: u64,
    /// Those that take no memory.
    zero: u64,
    /// Those that a clone has mapped before it runs.
    hot: usize,
}

impl TemplateInfo {
    /// One of this host's.
    pub fn new(name: &Name, template: &Template) -> Self {
        let (manifest, resident) = (template.manifest(), template.peek());
        let ram = resident.and_then(|it| Some(it.regions.all().first()?.pooled()?.sharing()));
        let pages = ram.map(|ram| {
            let [shared, own, zero] =
                [ram.shared, ram.unique + ram.cache, ram.zero].map(|it| it / PAGE_SIZE as u64);
            Pages { shared, own, zero, hot: manifest.hot_pages() }
        });
        let lender = template.lender.as_ref().map(|lender| lender.tier.to_string());
        Self { pages, lender, ..Self::of(name, &manifest) }
    }

    pub fn listed(name: &Name, listed: &Listed) -> Self {
        listed.as_ref().map_or_else(|why| Self::unusable(name, why), |it| Self::new(name, it))
    }

    /// One that may be in any tier.
    pub fn of(name: &Name, manifest: &Manifest) -> Self {
        let Details { created_at, origin } = match Details::of(manifest) {
            Ok(details) => details,
            Err(why) => return Self::unusable(name, why),
        };
        let (kind, memory_mib, vcpus) = match &origin {
            Origin::Vm(vm) => {
                let kind = if vm.shape.kind == Flavour::Linux {
                    TemplateKind::Linux
                } else {
                    TemplateKind::Unikernel
                };
                (kind, Some(vm.shape.memory_mib), Some(vm.shape.vcpus))
            }
            Origin::Function(saved) => (
                TemplateKind::Function,
                saved.function().ok().map(|it| it.settings.memory_mib),
                Some(1),
            ),
            Origin::Import => {
                let mib = manifest
                    .parts
                    .get(&Part::Ram)
                    .map(|ram| ram.blob.bytes.div_ceil(1 << 20) as u32);
                (TemplateKind::Firecracker, mib, None)
            }
        };
        let note = matches!(origin, Origin::Import).then(|| import_note(name));
        let (name, kind, created_at) = (name.to_string(), Some(kind), Some(created_at));
        Self { name, kind, memory_mib, vcpus, created_at, note, ..Self::default() }
    }

    pub fn unusable(name: &Name, why: impl std::fmt::Display) -> Self {
        Self { name: name.to_string(), error: Some(why.to_string()), ..Self::default() }
    }
}

pub fn import_note(name: &Name) -> String {
    format!(
        "Its state file is kept opaque, so it restores on the VMM that wrote it, such as stock \
         Firecracker, through Quickmatch's page server: quickmatch snapshot restore {name} \
         --api-sock SOCKET"
    )
}

//! Removing an account, with all that it owns on the nodes that are there.

use quickmatch_snapshotd::Tier;
use tokio::task::block_in_place;

use super::Node;
use crate::error::{ApiError, Kind};
use crate::survey::{Query, survey};
use crate::templates::{self, refusal};
use crate::tenants::Tenant;

impl Node {
    /// Refuses one that owns anything, unless `force`. Its keys go first, so a removal that is cut
    /// short leaves an account that can do nothing but be removed again.
    pub async fn remove_account(&self, tenant: &Tenant, force: bool) -> Result<(), ApiError> {
        let id = tenant.domain();
        if tenant.account.is_operator() {
            return Err(ApiError::invalid("The operator's account cannot be removed"));
        }
        let held = survey::<[usize; 3]>(self, Query::Holdings(id.into())).await?;
        if let Some(home) = tenant.account.home.as_ref().filter(|_| self.cluster.is_some())
            && held.iter().all(|it| it.0 != *home)
        {
            return Err(Kind::ServiceUnavailable.because(format!(
                "The account's home node, {home}, is not there. If it is gone for good, set another"
            )));
        }
        let [vms, uploads, templates] = [0, 1, 2].map(|at| held.iter().map(|it| it.1[at]).sum());
        let layers = self.layers.list(id).into_iter().filter(|it| !it.1.versions.is_empty());
        let owned = [
            ("functions", self.catalog.usage(id).functions as usize),
            ("layers", layers.count()),
            ("byways", self.byways.of(id).len()),
            ("VMs", vms),
            ("uploads", uploads),
            ("templates", templates),
        ];
        let owned =
            owned.iter().filter(|it| it.1 > 0).map(|(kind, count)| format!("{kind}: {count}"));
        let (owned, is_living) = (Vec::from_iter(owned), self.tenants.living(id).is_ok());
        if is_living && !force && !owned.is_empty() {
            return Err(Kind::ResourceConflict.because(format!(
                "The account {} is in use ({}). To delete all that with it, force the removal",
                tenant.account.name,
                owned.join(", ")
            )));
        }
        if is_living {
            let disable = |account: &mut crate::account::Account| {
                account.keys.clear();
                Ok(())
            };
            self.tenants.change(id, disable).await?;
        }
        self.catalog.clear(id).await?;
        self.layers.clear(id).await?;
        survey::<()>(self, Query::Clear(id.into())).await?;
        // Only now that none of its ports is left to go unguarded.
        self.byways.clear(id).await?;
        if let Some(courier) = &self.preparer.courier {
            block_in_place(|| courier.prune(id, |_| true))
                .map_err(refusal("use the object store"))?;
        }
        self.tenants.delete(id).await
    }

    /// How many VMs, uploads and templates an account has on this node.
    pub fn holdings(&self, id: &str) -> Result<[usize; 3], ApiError> {
        let domain = templates::domain(id).map_err(refusal("list the account's templates"))?;
        Ok([
            self.vms.list(id).len(),
            self.vms.uploads.list(id)?.len(),
            self.templates.disk().list(&domain).len(),
        ])
    }

    /// Deletes those.
    pub async fn clear(&self, id: &str) -> Result<(), ApiError> {
        self.vms.clear(id).await?;
        let remove_all = || {
            let (domain, disk) = (templates::domain(id)?, self.templates.disk());
            disk.list(&domain).iter().try_for_each(|it| disk.remove(&domain, &it.0).map(drop))
        };
        block_in_place(remove_all).map_err(refusal("delete the account's templates"))
    }
}

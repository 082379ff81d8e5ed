//! Each of the shop's functions. `deploy.sh` builds and deploys them.

fn main() -> std::io::Result<()> {
    quickmatch_shop::run(&std::env::var("SHOP_SERVICE").unwrap_or_default())
}

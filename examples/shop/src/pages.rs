//! The services that call others, one call after another. Each of the front end's pages is a chain.

use std::fmt::Write;

use crate::Shop;
use crate::backends::number;
use crate::rpc::Answer;

const RECOMMENDED: usize = 4;

struct Product {
    id: String,
    name: String,
    cents: u64,
    category: String,
}

impl Product {
    fn parse(line: &str) -> Result<Self, String> {
        let [id, name, cents, category] = Vec::from_iter(line.split(','))[..] else {
            return Err("the catalog is damaged".into());
        };
        Ok(Self {
            id: id.into(),
            name: name.into(),
            cents: number(cents)?,
            category: category.into(),
        })
    }
}

impl Shop {
    pub async fn page(&self, words: &[&str]) -> Answer {
        let body = match *words {
            [] => self.home("guest", "USD").await,
            ["home", user] => self.home(user, "USD").await,
            ["currency", user, currency] => self.home(user, currency).await,
            ["product", user, id] => self.product(user, id).await,
            ["add", user, id] => {
                self.peers.call("catalog", id).await?;
                self.peers.call("cart", &format!("add/{user}/{id}")).await?;
                self.cart(user).await
            }
            ["cart", user] => self.cart(user).await,
            ["checkout", user, card] => {
                let order = self.peers.call("checkout", &format!("{user}/USD/{card}")).await?;
                Ok(format!("<h1>Thank you, {user}</h1><p>{order}{}", self.suggestions("0").await?))
            }
            _ => Err("there is no such page".into()),
        }?;
        Ok(format!(
            "<!doctype html><title>Shop</title>{body}<footer>{}</footer>",
            self.peers.call("currency", "").await?
        ))
    }

    async fn home(&self, user: &str, currency: &str) -> Answer {
        let mut page = format!("<h1>Welcome, {user}</h1>{}<ul>", self.badge(user).await?);
        for line in self.peers.call("catalog", "").await?.lines() {
            let Product { id, name, cents, .. } = Product::parse(line)?;
            let price = self.price(cents, currency).await?;
            _ = write!(page, "<li><a href=/product/{user}/{id}>{name}</a> {price}");
        }
        Ok(format!("{page}</ul><aside>{}</aside>", self.peers.call("ads", "any").await?))
    }

    async fn product(&self, user: &str, id: &str) -> Answer {
        let Product { name, cents, category, .. } =
            Product::parse(&self.peers.call("catalog", id).await?)?;
        let (badge, price) = (self.badge(user).await?, self.price(cents, "USD").await?);
        let (others, ad) = (self.suggestions(id).await?, self.peers.call("ads", &category).await?);
        Ok(format!(
            "<h1>{name}</h1>{badge}<p>{price} <a href=/add/{user}/{id}>Add</a>{others}<aside>{ad}</aside>"
        ))
    }

    async fn cart(&self, user: &str) -> Answer {
        let (items, cents) = self.tally(user, "USD").await?;
        let (total, others) = (self.price(cents, "USD").await?, self.suggestions("0").await?);
        Ok(format!("<h1>The cart of {user}</h1><p>{items}<p>With shipping: {total}{others}"))
    }

    /// The checkout service.
    pub async fn order(&self, words: &[&str]) -> Answer {
        let [user, currency, card] = words else { return Err("checkout has no such call".into()) };
        let (items, cents) = self.tally(user, currency).await?;
        let (total, receipt) = (
            self.price(cents, currency).await?,
            self.peers.call("payment", &format!("{card}/{cents}")).await?,
        );
        let parcel = self.peers.call("shipping", &format!("ship/{user}")).await?;
        self.peers.call("cart", &format!("empty/{user}")).await?;
        let letter = self.peers.call("email", &format!("{user}/{receipt}")).await?;
        Ok(format!("{items}Paid {total} for {parcel}. {letter}"))
    }

    /// The recommendation service.
    pub async fn recommend(&self, words: &[&str]) -> Answer {
        let &[shown] = words else { return Err("recommendation has no such call".into()) };
        let all = self.peers.call("catalog", "").await?;
        let ids = Vec::from_iter(
            all.lines().filter_map(|it| it.split(',').next()).filter(|&it| it != shown),
        );
        Ok(Vec::from_iter(
            ids.iter().copied().cycle().skip(number(shown)? as usize % 64).take(RECOMMENDED),
        )
        .join(" "))
    }

    /// What is in a cart, and what it costs in cents with shipping.
    async fn tally(&self, user: &str, currency: &str) -> Result<(String, u64), String> {
        let (mut text, mut cents, mut items) = (String::new(), 0, 0);
        for line in self.peers.call("cart", &format!("show/{user}")).await?.lines() {
            let (id, count) = line.split_once(',').ok_or("the cart is damaged")?;
            let (product, count) =
                (Product::parse(&self.peers.call("catalog", id).await?)?, number(count)?);
            _ = write!(
                text,
                "{count} {} at {}. ",
                product.name,
                self.price(product.cents, currency).await?
            );
            (cents, items) = (cents + count * product.cents, items + count);
        }
        Ok((text, cents + number(&self.peers.call("shipping", &format!("quote/{items}")).await?)?))
    }

    async fn suggestions(&self, shown: &str) -> Answer {
        let mut text = "<p>Also:".to_owned();
        for id in self.peers.call("recommendation", shown).await?.split(' ') {
            _ = write!(text, " {}.", Product::parse(&self.peers.call("catalog", id).await?)?.name);
        }
        Ok(text)
    }

    async fn badge(&self, user: &str) -> Answer {
        let kinds = self.peers.call("cart", &format!("show/{user}")).await?.lines().count();
        Ok(format!("<a href=/cart/{user}>Cart ({kinds})</a>"))
    }

    async fn price(&self, cents: u64, currency: &str) -> Answer {
        self.peers.call("currency", &format!("{cents}/{currency}")).await
    }
}

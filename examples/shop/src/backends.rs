//! The services that call no other. A list has a line for each item, with commas between its fields.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use crate::rpc::Answer;

/// An id, a name, a price in cents, and a category.
const PRODUCTS: &str = "\
1,Tinderbox,1450,fire
2,Storm lantern,3899,light
3,Beeswax candles,975,light
4,Flint and steel,1999,fire
5,Cast-iron kettle,5425,kitchen
6,Enamel mug,850,kitchen
7,Wool blanket,7900,camp
8,Canvas satchel,6475,camp
9,Brass compass,2799,camp
";

/// What 10,000 cents buy of each. They are made up.
const RATES: [(&str, u64); 5] =
    [("USD", 10_000), ("EUR", 9_200), ("GBP", 7_900), ("CAD", 13_600), ("JPY", 1_500_000)];

/// With more, all carts are forgotten.
const MAX_CARTS: usize = 100_000;
const MAX_QUANTITY: u64 = 99;

/// By user, how many of each product.
#[derive(Default)]
pub struct Carts(RefCell<HashMap<String, BTreeMap<u8, u64>>>);

pub fn number(text: &str) -> Result<u64, String> {
    text.parse::<u32>().map(Into::into).map_err(|_| format!("{text} is not a number"))
}

pub fn answer(service: &str, words: &[&str]) -> Answer {
    let in_category =
        |category| PRODUCTS.lines().filter(move |it| it.rsplit(',').next() == Some(category));
    match (service, words) {
        ("catalog", []) => Ok(PRODUCTS.into()),
        ("catalog", [id]) => {
            let product = PRODUCTS.lines().find(|it| it.split(',').next() == Some(id));
            product.map(Into::into).ok_or_else(|| format!("there is no product {id}"))
        }
        ("currency", []) => Ok(RATES.map(|it| it.0).join(" ")),
        ("currency", [cents, code]) => {
            let (_, rate) = RATES
                .iter()
                .find(|it| it.0 == *code)
                .ok_or_else(|| format!("there is no {code}"))?;
            let hundredths = number(cents)? * rate / 10_000;
            Ok(format!("{}.{:02} {code}", hundredths / 100, hundredths % 100))
        }
        ("ads", [category]) => {
            let name = in_category(*category).next_back().and_then(|it| it.split(',').nth(1));
            Ok(format!("{} is on offer", name.unwrap_or("Everything")))
        }
        ("shipping", ["quote", items]) => {
            Ok(number(items)?.min(1).saturating_mul(499 + 50 * number(items)?).to_string())
        }
        ("shipping", ["ship", user]) => Ok(format!("parcel-{user}")),
        ("payment", [card, cents]) if passes_luhn(card) => {
            Ok(format!("{}x{}", &card[card.len() - 4..], number(cents)?))
        }
        ("payment", [_, _]) => Err("the card's number is wrong".into()),
        ("email", [user, receipt]) => Ok(format!("Dear {user}, your receipt is {receipt}")),
        _ => Err(format!("{service} has no such call")),
    }
}

fn passes_luhn(card: &str) -> bool {
    let weigh = |(place, digit): (usize, char)| {
        Some(digit.to_digit(10)? << (place % 2)).map(|it| it / 10 + it % 10)
    };
    card.len() >= 12
        && card
            .chars()
            .rev()
            .enumerate()
            .map(weigh)
            .sum::<Option<u32>>()
            .is_some_and(|it| it % 10 == 0)
}

impl Carts {
    pub fn answer(&self, words: &[&str]) -> Answer {
        let mut carts = self.0.borrow_mut();
        match *words {
            ["show", user] => Ok(carts
                .get(user)
                .into_iter()
                .flatten()
                .map(|(id, count)| format!("{id},{count}\n"))
                .collect()),
            ["add", user, id] => {
                if carts.len() >= MAX_CARTS {
                    carts.clear();
                }
                let count =
                    carts.entry(user.into()).or_default().entry(number(id)? as u8).or_default();
                *count = MAX_QUANTITY.min(*count + 1);
                Ok(count.to_string())
            }
            ["empty", user] => Ok(carts.remove(user).map_or(0, |it| it.len()).to_string()),
            _ => Err("cart has no such call".into()),
        }
    }
}

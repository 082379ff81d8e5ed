//! A function's sidecar, as its owner writes it and as it is stored.

use quickmatch_abi::shm::sidecar as wire;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::is_word;
use crate::account::is_account_id;
use crate::error::{ApiError, excerpt};

const MAX_HANDLERS: usize = 16;
const MAX_NAMES: usize = 256;
const MAX_RATE: u32 = 100_000_000;

/// What a caller is called that has come to a published port.
pub const OUTSIDE: &str = "$outside";

/// Handlers, which see each message to or from another function in this order. One that stops a
/// message hides it from those after it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Sidecar {
    handlers: Vec<Handler>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[schema(as = SidecarHandler)]
enum Handler {
    /// Refuses the functions that a list lacks. With no list, it refuses none.
    Allow {
        #[serde(skip_serializing_if = "Option::is_none")]
        callers: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        callees: Option<Vec<String>>,
    },
    /// Lets the functions of these other accounts connect to it and invoke it. With none, none may.
    Admit { accounts: Vec<String> },
    /// Makes an instance's messages wait. The `burst` is 1 unless it is given.
    RateLimit {
        on: Direction,
        per_second: u32,
        #[serde(default = "one")]
        burst: u32,
    },
    /// Counts messages.
    Metrics {},
    /// Logs one message in `every`.
    Log {
        #[serde(default = "one")]
        every: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Send,
    Receive,
}

fn one() -> u32 {
    1
}

impl Sidecar {
    pub fn check(&self) -> Result<(), ApiError> {
        let require =
            |is_met, rule: String| if is_met { Ok(()) } else { Err(ApiError::invalid(rule)) };
        let metrics = self.handlers.iter().filter(|it| matches!(it, Handler::Metrics {}));
        require(
            self.handlers.len() <= MAX_HANDLERS,
            format!("A sidecar has at most {MAX_HANDLERS} handlers"),
        )?;
        require(metrics.count() <= 1, "A sidecar has at most one metrics handler".into())?;
        self.handlers.iter().try_for_each(|handler| match handler {
            Handler::Allow { callers: None, callees: None } => {
                require(false, "An allow handler needs callers, callees or both".into())
            }
            Handler::Allow { callers, callees } => {
                callers.iter().chain(callees).try_for_each(|names| {
                    require(
                        names.len() <= MAX_NAMES,
                        format!("An allow-list has at most {MAX_NAMES} names"),
                    )?;
                    let rule =
                        |name| format!("{:?} is not the bare name of a function", excerpt(name));
                    names.iter().try_for_each(|name| {
                        require(is_word(name, 64) || name == OUTSIDE, rule(name))
                    })
                })
            }
            Handler::Admit { accounts } => require(
                accounts.len() <= MAX_NAMES && accounts.iter().all(|it| is_account_id(it)),
                format!("An admit handler lists up to {MAX_NAMES} accounts, each by its 12 digits"),
            ),
            Handler::RateLimit { per_second, burst, .. } => require(
                [per_second, burst].iter().all(|it| (1..=MAX_RATE).contains(it)),
                format!("per_second and burst must be from 1 to {MAX_RATE}"),
            ),
            Handler::Metrics {} => Ok(()),
            Handler::Log { every } => require(*every > 0, "every must be 1 or more".into()),
        })
    }

    pub fn admits(&self, account: &str) -> bool {
        let lists_it = |it: &Handler| matches!(it, Handler::Admit { accounts } if accounts.iter().any(|it| it == account));
        self.handlers.iter().any(lists_it)
    }

    pub fn allows_caller(&self, name: &str) -> bool {
        !self
            .handlers
            .iter()
            .any(|it| matches!(it, Handler::Allow { callers, .. } if lacks(callers, name)))
    }

    pub fn allows_callee(&self, name: &str) -> bool {
        !self
            .handlers
            .iter()
            .any(|it| matches!(it, Handler::Allow { callees, .. } if lacks(callees, name)))
    }

    /// As a guest takes it.
    pub fn chain(&self) -> Vec<wire::Handler> {
        let convert = |handler| {
            Some(match handler {
                Handler::Admit { .. } => return None,
                Handler::Allow { callers, callees } => wire::Handler::Allow { callers, callees },
                Handler::RateLimit { on, per_second, burst } => {
                    let on = if on == Direction::Send {
                        wire::Direction::Send
                    } else {
                        wire::Direction::Receive
                    };
                    wire::Handler::RateLimit { on, per_second, burst }
                }
                Handler::Metrics {} => wire::Handler::Metrics,
                Handler::Log { every } => wire::Handler::Log(every),
            })
        };
        self.handlers.iter().cloned().filter_map(convert).collect()
    }
}

fn lacks(list: &Option<Vec<String>>, name: &str) -> bool {
    list.as_ref().is_some_and(|list| !list.iter().any(|it| it == name))
}

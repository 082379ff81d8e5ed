//! Invocations by name, at [`quickmatch_abi::shm::INVOKER`]. The flow says who is calling, so there
//! is no HTTP and no signature.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use quickmatch_abi::frame::MAX_PAYLOAD;
use quickmatch_abi::shm::{Invoked, MAX_NAME};
use quickmatch_gateway::Service;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};
use tokio::time::timeout;
use uuid::Uuid;

use super::Member;
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::inflow::STALL_LIMIT;
use crate::invoke::{Admission, Call, invoke};

impl Service for Member {
    fn serve(self: Arc<Self>, stream: DuplexStream) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            let mut stream = BufReader::new(stream);
            let answer = self.invoke(&mut stream).await;
            let (how, body) =
                answer.unwrap_or_else(|error| (Invoked::Refused, error.message.into()));
            // A caller that is still writing would not read the answer.
            _ = io::copy(&mut stream, &mut io::sink()).await;
            _ = stream.write_all_buf(&mut bytes::Buf::chain(&[how as u8][..], body)).await;
        })
    }
}

impl Member {
    async fn invoke(
        &self,
        stream: &mut BufReader<DuplexStream>,
    ) -> Result<(Invoked, Bytes), ApiError> {
        let unread = |error| {
            Kind::InvalidRequestContent.because(format!("Could not read the request: {error}"))
        };
        let (mut name, mut event) = (String::new(), Vec::new());
        stream.take(MAX_NAME as u64 + 1).read_line(&mut name).await.map_err(unread)?;
        let (node, id) = (self.node()?, Uuid::new_v4());
        let (entry, qualifier) = self.find(&node, name.trim_end())?;
        let target = Target { qualifier: qualifier.as_deref(), ..entry.family.latest.target() };
        // This comes first, so that the account's concurrency bounds the events that are held.
        let admission = Admission::at_once(&node, &entry, &target, id).await?;
        let read =
            timeout(STALL_LIMIT, stream.take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut event)).await;
        if read.unwrap_or_else(|late| Err(late.into())).map_err(unread)? > MAX_PAYLOAD {
            return Err(
                Kind::RequestTooLarge.because(format!("The event is over {MAX_PAYLOAD} bytes"))
            );
        }
        let call =
            Call { is_chained: true, ..Call::new(id, &target, None, Call::event(event.into())?) };
        // As over HTTP, the handler runs on if its caller goes.
        let finished = tokio::spawn(async move {
            Ok(match invoke(&node, admission, &call, None).await?.result {
                Ok(result) => (Invoked::Result, result),
                Err(failure) => (Invoked::Error, failure.body(&call.request_id)),
            })
        });
        finished.await.map_err(|error| ApiError::host("invoke", error))?
    }
}

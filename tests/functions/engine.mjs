import { once } from "node:events";
import { setFlagsFromString } from "node:v8";
import { Worker } from "node:worker_threads";

import { GetObjectCommand, S3Client } from "@aws-sdk/client-s3";
import { getSignedUrl } from "@aws-sdk/s3-request-presigner";

const actions = {
  async worker() {
    const source = "require('worker_threads').parentPort.postMessage([Math.random(), crypto.randomUUID()])";
    const [drawn] = await once(new Worker(source, { eval: true }), "message");
    return drawn;
  },
  jit() {
    setFlagsFromString("--allow-natives-syntax");
    return eval(`const double = (x) => 2 * x;
      %PrepareFunctionForOptimization(double); double(1); %OptimizeFunctionOnNextCall(double);
      [double(21), %ActiveTierIsTurbofan(double)]`);
  },
  sdk() {
    const client = new S3Client({ credentials: { accessKeyId: "id", secretAccessKey: "secret" } });
    return getSignedUrl(client, new GetObjectCommand({ Bucket: "pail", Key: "key" }));
  },
  echo: ({ text }) => text,
  reject: () => Promise.reject(new RangeError("rejected")),
  crash: () => new Promise(() => setTimeout(() => JSON.parse("uncaught"))),
};

export const handler = async (event) => actions[event.action](event);

import { createServer } from "node:http";

createServer((_, response) => response.end(JSON.stringify(Math.random()))).listen(7004);

export const handler = async ({ name }) => (await fetch(`http://${name}.quickmatch.internal:7004/from/node`)).text();

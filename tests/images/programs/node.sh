# shellcheck shell=bash
node - <<'NODE'
const os = require("os"), fs = require("fs"), { Worker } = require("worker_threads");
const { once } = require("events");
(async () => {
  console.log(os.userInfo().uid === process.getuid(), os.cpus().length > 0, "lo" in os.networkInterfaces());
  console.log(new Date(0).toString(), (1234.5).toLocaleString("de"), require("tls").rootCertificates.length);
  console.log(require("child_process").execSync("echo child").toString());
  const code = "require('worker_threads').parentPort.postMessage(42)";
  console.log(await once(new Worker(code, { eval: true }), "message"));
  const watcher = fs.watch(".");
  fs.writeFileSync("file", "text");
  console.log((await once(watcher, "change"))[1], await fs.promises.readFile("file", "utf8"));
  const server = require("http").createServer((_, answer) => answer.end("served")).listen(0, "localhost");
  await once(server, "listening");
  console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
  process.exit();
})();
NODE

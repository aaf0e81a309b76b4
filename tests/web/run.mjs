// node run.mjs PACKAGE MODEL.onnx INPUTS.json: prints the logits that the runtime PACKAGE computes for each input.
import { readFile } from "node:fs/promises";

const [runtime, model, inputs] = process.argv.slice(2);
const { default: ort } = await import(runtime);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(await readFile(model));
const outputs = [];
for (const { pixels, shape } of JSON.parse(await readFile(inputs, "utf8"))) {
  const { logits } = await session.run({ image: new ort.Tensor("float32", Float32Array.from(pixels), shape) });
  outputs.push(Array.from(logits.data));
}
console.log(JSON.stringify(outputs));

// The page's side of browser.py. Tensors cross as files of raw bytes, and strings as lists.

const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const VERBOSE = 0;

// The runtime binds these when it starts, and says only through them where it placed the nodes.
const log = [];
for (const level of ["log", "warn", "error"]) console[level] = (...parts) => log.push(parts.join(" "));

let ort, probeSession, device, lost, deviceFailure, model, options, session, feeds;

async function request(name, settings) {
  const response = await fetch(name, settings);
  if (!response.ok) throw new Error(`${name}: HTTP ${response.status}`);
  return response.arrayBuffer();
}

const download = async (name) => new Uint8Array(await request(name));
const describe = (value) => ({ name: value.name, type: value.type, shape: value.shape });

const calls = {
  async probe() {
    if (!crossOriginIsolated) throw new Error("the page is not isolated, so its clock is too coarse");
    ort = await import("./ort.webgpu.min.mjs");
    // Sessions share one device. While this one lives, that stays the device which is reported here.
    probeSession = await ort.InferenceSession.create(await download("probe"), { executionProviders: ["webgpu"] });
    await probeSession.run({ x: new ort.Tensor("float32", [1], [1]) });
    device = await ort.env.webgpu.device;
    device.lost.then(({ message }) => (lost = `the WebGPU device was lost: ${message}`));
    device.addEventListener("uncapturederror", ({ error }) => (deviceFailure ??= `WebGPU: ${error.message}`));
    const { description, vendor, architecture, isFallbackAdapter, type } = device.adapterInfo;
    return { name: description || `${vendor} ${architecture}`, software: isFallbackAdapter || type === "CPU" };
  },

  async load({ locations, optimize }) {
    model = await download("model");
    options = {
      executionProviders: ["webgpu"],
      graphOptimizationLevel: optimize ? "all" : "disabled",
      externalData: await Promise.all(locations.map(async (path, n) => ({ path, data: await download(`data${n}`) }))),
    };
  },

  async prepare() {
    session = await ort.InferenceSession.create(model, options);
    if ((await ort.env.webgpu.device) !== device) throw new Error("the model is not on the device that was probed");
  },

  // From a second session, since a verbose one also logs each kernel of each timed call.
  async verboseLog() {
    await (await ort.InferenceSession.create(model, { ...options, logSeverityLevel: VERBOSE })).release();
    return log.splice(0).join("\n");
  },

  signature: () => [session.inputMetadata.map(describe), session.outputMetadata.map(describe)],

  async feed({ inputs }) {
    const tensor = async ({ name, type, shape, strings }, n) => [
      name,
      new ort.Tensor(type, strings ?? new ARRAYS[type](await request(`input${n}`)), shape),
    ];
    feeds = Object.fromEntries(await Promise.all(inputs.map(tensor)));
  },

  async run({ names }) {
    const before = performance.now();
    // It resolves once the outputs have been read back from the device.
    const results = await session.run(feeds, names);
    const ms = performance.now() - before;
    const send = async (name, n) => {
      const { type, dims: shape, data } = results[name];
      if (type === "string") return { type, shape, strings: data };
      // Playwright is sent a copy of any body but a Blob.
      await request(`output${n}`, { method: "PUT", body: new Blob([data]) });
      return { type, shape };
    };
    return { ms, outputs: await Promise.all(names.map(send)) };
  },
};

globalThis.answer = async (name, parameters) => {
  let reply;
  try {
    reply = { value: await calls[name](parameters) };
  } catch (error) {
    reply = { error: error?.message ?? String(error) };
  }
  // Not an answer but a crash: this is how a page sees the GPU process die.
  if (lost) throw new Error(lost);
  // WebGPU throws nothing: a failed shader leaves its output buffer as it was.
  if (deviceFailure) reply = { error: deviceFailure };
  return { ...reply, log: log.splice(0) };
};

// The page that runs models in onnxruntime-web. browser_backend.py calls `start` once, then `run`.

const TYPED_ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: globalThis.Float16Array ?? Uint16Array,
  int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array,
  bool: Uint8Array, int4: Uint8Array, uint4: Uint8Array,
};
const UNSUPPORTED_PATTERN = /fallback to CPU EP|NOT_IMPLEMENTED|Could not find an implementation|unsupported data type|ERROR_CODE: (9|10)\b/i;

let ort, provider, contextLossMessage, deviceError, abortRun;

// When a context is lost, or an error escapes WebAssembly, onnxruntime-web's promises never settle.
const handleContextLoss = (message) => { contextLossMessage = message; abortRun?.(); };
addEventListener("error", (event) => abortRun?.(event.error ?? event.message));
addEventListener("unhandledrejection", (event) => abortRun?.(event.reason));

export async function start({ name, script, options }) {
  provider = { name, ...options };
  let device = "WebAssembly on the CPU", float16 = true;
  if (name === "webgpu") {
    const adapter = await navigator.gpu?.requestAdapter();
    if (!adapter) return { error: "this browser offers no WebGPU adapter" };
    const { vendor, architecture, description } = adapter.info;
    device = [vendor, architecture, description].filter(Boolean).join(" ");
    float16 = adapter.features.has("shader-f16");
    // A failed shader leaves its output as zeros, and says so only on the device.
    const requestDevice = GPUAdapter.prototype.requestDevice;
    GPUAdapter.prototype.requestDevice = async function (...args) {
      const gpu = await requestDevice.apply(this, args);
      gpu.addEventListener("uncapturederror", (event) => (deviceError = event.error.message));
      gpu.lost.then((info) => info.reason !== "destroyed" && handleContextLoss(info.message));
      return gpu;
    };
  }
  if (name === "webnn") {
    if (!navigator.ml) return { error: "this browser has no WebNN; use a Chrome or Edge that has it" };
    try {
      provider.context = await navigator.ml.createContext(options);
    } catch (error) {
      return { error: `this browser has no WebNN back end (${error.message}); use a Chrome or Edge that has one` };
    }
    provider.context.lost?.then((info) => handleContextLoss(info.message));
    device = `WebNN, asked for ${options.deviceType}`;
  }
  ort = await import(`./${script}`);
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "error";
  return { device, float16 };
}

export async function run({ sizes, inputs, level }) {
  const bytes = await (await fetch("inputs.bin")).arrayBuffer();
  let offset = 0, stage = "session", session;
  const [model, ...data] = sizes.map((size) => bytes.slice(offset, (offset += size)));
  deviceError = undefined;
  let isAborted = false;
  const abortPromise = new Promise((_, reject) => (abortRun = (reason) => { isAborted = true; reject(reason); }));
  const raceWithAbort = (promise) => Promise.race([promise, abortPromise]);
  try {
    session = await raceWithAbort(ort.InferenceSession.create(new Uint8Array(model), {
      executionProviders: [provider],
      // Constant folding would compute on the CPU, and nothing here could tell.
      graphOptimizationLevel: level,
      extra: provider.name === "wasm" ? {} : {
        session: { disable_cpu_ep_fallback: "1" },
        optimization: { disable_specified_optimizers: "ConstantFolding" },
      },
    }));
    stage = "run";
    const feeds = inputs.map(([name, type, shape], i) => [name, new ort.Tensor(type, new TYPED_ARRAYS[type](data[i]), shape)]);
    const results = await raceWithAbort(session.run(Object.fromEntries(feeds)));
    const outputs = session.outputNames.map((name) => results[name]);
    const parts = outputs.map(({ data }) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    await fetch("outputs.bin", { method: "POST", body: new Blob(parts) });
    if (contextLossMessage !== undefined || deviceError) throw new Error(deviceError ?? "");
    return { outputs: outputs.map(({ type, dims }, i) => [type, dims, parts[i].length]) };
  } catch (error) {
    const message = contextLossMessage === undefined ? String(error?.message ?? error) : `Context is lost: ${contextLossMessage}`;
    const unsupported = contextLossMessage === undefined && UNSUPPORTED_PATTERN.test(message);
    // After an error in a run, onnxruntime-web's state may be corrupt.
    return { error: message, stage, unsupported, needsRestart: isAborted || contextLossMessage !== undefined || (stage === "run" && !unsupported) };
  } finally {
    if (!isAborted) await session?.release().catch(() => {});
  }
}

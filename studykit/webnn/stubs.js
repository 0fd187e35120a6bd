// Just enough of a browser and of testharness.js for a suite to list its subtests. None of them is run.

globalThis.self = globalThis.window = globalThis;
globalThis.location = { search: "?cpu" };
globalThis.navigator = { ml: {} };
globalThis.URLSearchParams = class {
  get() { return null; }
  getAll() { return []; }
  has() { return false; }
};
globalThis.structuredClone = (value) => {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map(structuredClone);
  if (ArrayBuffer.isView(value)) return value.slice();
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, structuredClone(item)]));
};
for (const name of ["setup", "promise_setup", "assert_implements", "assert_implements_optional"]) {
  globalThis[name] = () => {};
}
// V8's memory limit does not count these, and only tests that we never run need large ones.
for (const name of Object.getOwnPropertyNames(globalThis).filter((name) => /.Array$|ArrayBuffer$/.test(name))) {
  globalThis[name] = new Proxy(globalThis[name], {
    construct(target, args) {
      if (typeof args[0] === "number" && args[0] > 2 ** 24) throw new RangeError(`${name} is too large`);
      return new target(...args);
    },
  });
}

globalThis.studykit = {
  subtests: [],

  // Runs a suite's script and returns its subtests as JSON.
  collectSubtests(script) {
    const startIndex = this.subtests.length;
    const addSubtest = (subtest) => this.subtests.push({ index: this.subtests.length, ...subtest });
    globalThis.test = globalThis.promise_test = (_, name) => addSubtest({ name: name ?? "unnamed" });
    // Harnesses differ in the order of their arguments, and in taking one subtest or a list.
    script((...args) => {
      const tolerance = args.filter((arg) => typeof arg === "function" && arg !== test).at(-1);
      for (const subtest of [args.find((arg) => typeof arg === "object")].flat()) {
        const { name, graph } = subtest;
        addSubtest({ name, graph, tolerance, function: tolerance?.name, required: this.isRequired(subtest) });
      }
    });
    return JSON.stringify(this.subtests.slice(startIndex), (_, value) => {
      if (typeof value === "bigint") return `${value}n`;
      if (Object.is(value, -0)) return "-0";
      if (ArrayBuffer.isView(value)) return Array.from(value);
      return typeof value === "number" && !Number.isFinite(value) ? String(value) : value;
    });
  },

  isRequired(subtest) {
    try {
      return isMinimumTest(subtest);
    } catch {
      return undefined; // this harness does not distinguish required from optional subtests
    }
  },

  // Returns [metric, tolerance] of the subtest `index` as JSON, given its intermediate `shapes`.
  computeTolerance(index, shapes) {
    const { tolerance, graph } = this.subtests[index];
    const { metricType, value } = tolerance(graph, shapes);
    // With no value for a type, the harness compares with undefined, and any distance passes.
    return JSON.stringify([metricType, value === undefined ? "Infinity" : String(value)]);
  },
};

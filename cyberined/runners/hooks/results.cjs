// Has jest, vitest, mocha, Playwright and `node --test` write down each test's outcome. Node loads it
// before any program of the check. The records are described in cyberined/runners/records.py.
"use strict";

const fs = require("fs");
const Module = require("module");
const path = require("path");

const REPORTS = "CYBERINE_TEST_REPORTS";
const MAX_MESSAGE = 20000;
const env = process.env;
const goesOn = Boolean(env.CYBERINE_TEST_GO_ON);

/** One run's records. Runners that its tests start have nowhere to report. */
class Report {
  constructor() {
    this.top = fs.realpathSync(env.CYBERINE_TEST_TOP);
    const name = `${process.pid}-${Math.random().toString(16).slice(2)}.jsonl`;
    this.descriptor = fs.openSync(path.join(env[REPORTS], name), "wx");
    this.lines = [];
    this.seen = new Map();
    this.isComplete = false;
    this.isBroken = false;
    this.directory = env[REPORTS];
    delete env[REPORTS];
    process.on("exit", () => this.attempt(() => this.finish()));
  }

  /** Keeps a fault in the reporting from reaching the tests. The report is then left unfinished. */
  attempt(action) {
    try {
      action();
    } catch (error) {
      this.isBroken = true;
    }
  }

  add(absolute, titles, status, message, project) {
    const file = path.relative(this.top, absolute);
    const name = [file, ...titles].join(" > ");
    // The same test in another project is the same test. Another of the same title is not.
    const key = `${project}\0${name}`;
    const number = (this.seen.get(key) || 0) + 1;
    this.seen.set(key, number);
    const why = status === "failed" || status === "unloadable" ? causeFirst(message) : "";
    this.lines.push(JSON.stringify([number > 1 ? `${name}[${number}]` : name, status, file, why]));
  }

  finish() {
    if (this.beforeFinishing) this.beforeFinishing();
    if (this.isComplete && !this.isBroken) {
      fs.writeFileSync(this.descriptor, [...this.lines, '"end"\n'].join("\n"));
    }
  }
}

function openReport() {
  try {
    return env[REPORTS] ? new Report() : null;
  } catch (error) {
    return null;
  }
}

/** Puts the expected and the actual value on the first line, and drops the runner's own frames. */
function causeFirst(message) {
  const text = String(message || "").slice(0, MAX_MESSAGE).replace(/\x1b\[[0-9;]*m/g, "");
  const all = text.split("\n").filter((line) => line.trim());
  // Jest puts a heading, and often a page of advice, before the error of a file that did not load.
  const isHeading = /Test suite failed to/.test(all[0]);
  const lines = isHeading ? all.slice(Math.max(1, all.findIndex((line) => /^\s*\w*Error\b/.test(line)))) : all;
  const end = lines.findIndex((line) => /^\s+at |^\s*>? *\d+ \|/.test(line));
  const cause = lines.slice(0, end > 0 ? Math.min(end, 6) : 6);
  const rest = lines.slice(cause.length).filter((line) => !/^\s+at .*(node_modules|node:)/.test(line));
  return [cause.join(" ").replace(/\s+/g, " "), ...rest].join("\n");
}

function describe(error) {
  if (!error || typeof error !== "object") return String(error);
  const stack = String(error.stack || "");
  return stack.includes(error.message) ? stack : `${error.message}\n${stack}`;
}

function watchJest() {
  let report = null;
  const extensions = {
    "@jest/core": (core) => ({
      runCLI(argv, ...rest) {
        const runsTests = !(argv.listTests || argv.showConfig || argv.clearCache);
        const own = runsTests ? openReport() : null;
        if (!own) return core.runCLI(argv, ...rest);
        report = own;
        own.isComplete = Boolean(argv.bail); // jest then exits without returning
        own.beforeFinishing = () => {
          if (!own.lines.length) own.isComplete = true; // and so it does if it finds no test
        };
        return core.runCLI(argv, ...rest).then((outcome) => {
          own.isComplete = true;
          const { bail, collectCoverage, coverageThreshold } = outcome.globalConfig || { bail: 1 };
          if (goesOn && !bail && !(collectCoverage && coverageThreshold)) outcome.results.success = true;
          report = null;
          env[REPORTS] = own.directory;
          return outcome;
        });
      },
    }),
    "@jest/test-result": (results) => ({
      addResult(all, file) {
        if (report) report.attempt(() => addJestFile(report, file));
        return results.addResult(all, file);
      },
    }),
  };
  const load = Module._load;
  Module._load = function (request) {
    const loaded = load.apply(this, arguments);
    if (request !== "@jest/core" && request !== "@jest/test-result") return loaded;
    const all = { ...Object.getOwnPropertyDescriptors(loaded) };
    for (const [name, value] of Object.entries(extensions[request](loaded))) {
      if (name in all) all[name] = { value, enumerable: true };
    }
    return Object.defineProperties({}, all);
  };
}

function addJestFile(report, file) {
  const once = report.lines.length; // a file is given once for each project that has it
  if (file.testExecError) {
    const message = file.failureMessage || describe(file.testExecError);
    report.add(file.testFilePath, [], "unloadable", message, once);
  }
  for (const test of file.testResults) {
    const hasRun = test.status === "failed" || (test.status === "passed" && !test.failing);
    const titles = [...test.ancestorTitles, test.title];
    const message = (test.failureMessages || []).join("\n");
    report.add(file.testFilePath, titles, hasRun ? test.status : "skipped", message, once);
  }
}

/** Vitest has no option that adds a reporter, but hands itself to its reporters and sequencer. */
function watchVitest(directory) {
  const report = openReport();
  if (!report) return;
  let vitest = null;
  const spy = (prototype, method, find) => {
    const original = prototype && Object.getOwnPropertyDescriptor(prototype, method);
    if (!original || typeof original.value !== "function") return;
    prototype[method] = function (...args) {
      const found = find(this, args[0]);
      if (found && found.state) vitest = vitest || found;
      return original.value.apply(this, args);
    };
  };
  const spyOn = async (name) => {
    const url = require("url").pathToFileURL(path.join(directory, "dist", `${name}.js`));
    const exported = await import(url.href);
    for (const [key, value] of Object.entries(exported)) {
      if (!/(Reporter|Sequencer)$/.test(key) || !value) continue;
      for (let one = value.prototype; one; one = Object.getPrototypeOf(one)) {
        spy(one, "onInit", (self, given) => given);
        spy(one, "sort", (self) => self.ctx);
      }
    }
    return "DefaultReporter" in exported;
  };
  // From 4.1 on, the first has the reporters too, and the second prints a warning.
  spyOn("node").then((hasReporters) => hasReporters || spyOn("reporters")).catch(() => {});
  report.beforeFinishing = () => {
    if (!vitest) return;
    for (const file of vitest.state.getFiles()) addVitestTask(report, file, file, []);
    const [unhandled] = vitest.state.getUnhandledErrors();
    if (unhandled && process.exitCode) {
      const record = ["vitest: unhandled errors", "unloadable", null, causeFirst(describe(unhandled))];
      report.lines.push(JSON.stringify(record));
    }
    report.isComplete = true;
    const { bail, coverage } = vitest.config;
    if (goesOn && !bail && !(coverage && coverage.enabled)) process.exitCode = 0;
  };
}

function addVitestTask(report, file, task, titles) {
  const { state, errors = [] } = task.result || {};
  const message = errors.map(describe).join("\n");
  if (task.tasks) {
    if (state === "fail" && errors.length) {
      const status = task === file ? "unloadable" : "failed";
      report.add(file.filepath, titles, status, message, file.id);
    }
    for (const inner of task.tasks) addVitestTask(report, file, inner, [...titles, inner.name]);
    return;
  }
  const status = state === "fail" ? "failed" : state === "pass" && !task.fails ? "passed" : "skipped";
  report.add(file.filepath, titles, status, message, file.id);
}

/** `--test-reporter` would replace the default one, so the events are read from their stream. */
function watchNodeTest() {
  const report = openReport();
  if (!report) return;
  const { prototype } = require("stream").Readable;
  const push = prototype.push;
  const titles = [];
  const files = [];
  const stderr = new Map();
  report.beforeFinishing = () => {
    const hasThreshold = process.execArgv.some((word) => word.startsWith("--test-coverage-"));
    if (goesOn && report.isComplete && !hasThreshold) process.exitCode = 0;
  };
  const onEvent = ({ type, data }) => {
    if (type === "test:stderr") {
      const file = path.resolve(data.file);
      stderr.set(file, ((stderr.get(file) || "") + data.message + "\n").slice(0, MAX_MESSAGE));
    } else if (type === "test:start") {
      titles.splice(data.nesting, Infinity, String(data.name));
      files.splice(data.nesting, Infinity, data.file);
    } else if (type === "test:plan" && data.nesting === 0) {
      report.isComplete = true;
    } else if (type === "test:pass" || type === "test:fail") {
      addNodeTest(type === "test:pass", data);
    }
  };
  const addNodeTest = (hasPassed, { name, nesting, skip, todo, details, file: own }) => {
    const given = (nesting && files[0]) || own || name;
    const file = given.startsWith("file:") ? require("url").fileURLToPath(given) : path.resolve(given);
    const { error = {}, type } = details || {};
    const message = describe(error.cause || error);
    if (nesting === 0 && path.resolve(name) === file) {
      // The file itself: it has no tests, or its process failed.
      const output = stderr.get(file) || "";
      const cause = /^\w*Error\b.*/m.exec(output);
      report.add(file, [], hasPassed ? "passed" : "unloadable", `${cause ? cause[0] : message}\n    at ${name}\n${output}`);
    } else if (type !== "suite" || !(hasPassed || error.failureType === "subtestsFailed")) {
      const isSkipped = (skip !== undefined && skip !== false) || (todo !== undefined && todo !== false);
      const status = isSkipped ? "skipped" : hasPassed ? "passed" : "failed";
      report.add(file, [...titles.slice(0, nesting), name], status, message);
    }
  };
  prototype.push = function (event) {
    if (event && event.data && this.constructor.name === "TestsStream") {
      report.attempt(() => onEvent(event));
    }
    return push.apply(this, arguments);
  };
}

/** Mocha's own modules are loaded by relative paths, so its class is told by what it has. */
function watchMocha() {
  const load = Module._load;
  Module._load = function () {
    const loaded = load.apply(this, arguments);
    const isMocha = typeof loaded === "function" && loaded.name === "Mocha" && loaded.prototype;
    if (!isMocha || !loaded.prototype.run) return loaded;
    Module._load = load;
    const run = loaded.prototype.run;
    loaded.prototype.run = function () {
      // In parallel mode, the workers would each report only a part.
      if (this.options.parallel) delete env[REPORTS];
      const report = openReport();
      const [done] = arguments;
      const isLenient = goesOn && report && done && !this.options.bail && !this.suite.bail();
      const runner = run.apply(this, isLenient ? [() => done(0)] : arguments);
      if (report) report.attempt(() => listenToMocha(report, runner));
      return runner;
    };
    return loaded;
  };
}

function listenToMocha(report, runner) {
  const add = (status) => (test, error) =>
    report.attempt(() => {
      // A hook that fails keeps its tests from running.
      const how = test.type === "hook" ? "unloadable" : status;
      report.add(test.file || test.parent.file, test.titlePath(), how, describe(error));
    });
  runner.on("pass", add("passed")).on("fail", add("failed")).on("pending", add("skipped"));
  runner.on("end", () => (report.isComplete = true));
}

/** Playwright adds the reporter that a variable names to those of the project. */
function watchPlaywright() {
  if (env.PW_TEST_REPORTER || process.argv.includes("--list")) return;
  env.PW_TEST_REPORTER = __filename;
  module.exports = class {
    constructor() {
      delete env.PW_TEST_REPORTER;
      this.report = openReport();
    }
    printsToStdio() {
      return false;
    }
    onBegin(config, suite) {
      this.suite = suite;
    }
    onError(error) {
      const { report } = this;
      if (!report) return;
      const file = error.location && path.relative(report.top, error.location.file);
      const record = [file || "playwright: errors", "unloadable", file || null, causeFirst(error.message)];
      report.lines.push(JSON.stringify(record));
    }
    onEnd() {
      const { report, suite } = this;
      if (!report) return;
      report.attempt(() => (suite ? suite.allTests() : []).forEach((test) => addPlaywrightTest(report, test)));
      report.isComplete = true;
    }
  };
}

function addPlaywrightTest(report, test) {
  const [, project, , ...titles] = test.titlePath();
  const outcome = test.outcome();
  const hasPassed = outcome !== "skipped" && test.expectedStatus === "passed";
  const status = outcome === "unexpected" ? "failed" : hasPassed ? "passed" : "skipped";
  const { errors = [] } = test.results[test.results.length - 1] || {};
  let file = test.parent; // the test's own location may be that of a helper that declares it
  while (file.parent.parent.parent) file = file.parent;
  report.add(file.location.file, titles, status, errors.map(describe).join("\n"), project);
}

function vitestDirectory() {
  const program = fs.realpathSync(process.argv[1]);
  const isCli = /\/vitest\/(vitest\.mjs|dist\/cli\.m?js)$/.test(program);
  const runsTests = !process.argv.some((word) => /^(list|bench|init|-v|--version|-h|--help)$/.test(word));
  return isCli && runsTests ? program.replace(/\/(vitest\.mjs|dist\/cli\.m?js)$/, "") : null;
}

if (env[REPORTS] && !env.CTEST_INTERACTIVE_DEBUG_MODE) {
  try {
    // A script that npm starts may set NODE_OPTIONS anew. The `node` in that directory mends that.
    const wrappers = path.join(__dirname, "../node");
    if (fs.existsSync(wrappers) && env.PATH) env.PATH = `${wrappers}:${env.PATH}`;
    if (process.execArgv.includes("--test")) watchNodeTest();
    else if (/vitest/.test(process.argv[1]) && vitestDirectory()) watchVitest(vitestDirectory());
    else if (/(\/_?mocha(\.js)?|\/mocha\/lib\/cli\/cli(\.js)?)$/.test(process.argv[1])) watchMocha();
    else if (/\/playwright(\/(test\/)?cli\.js)?$/.test(process.argv[1]) && process.argv[2] === "test") watchPlaywright();
    else watchJest();
  } catch (error) {
    // The check goes by its exit code.
  }
}

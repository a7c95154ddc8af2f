// `make lint` installs these packages in .tools/eslint, and puts them on NODE_PATH.
const js = require("@eslint/js");
const globals = require("globals");
const typescript = require("typescript-eslint");

const CONSOLE = "agent_service/frontends/console/static/**/*.js";

module.exports = [
  { ignores: [".*", "**/gen/", "**/dist/"] },
  js.configs.recommended,
  ...typescript.configs.recommendedTypeChecked.map((config) => ({ ...config, files: ["**/*.ts"] })),
  {
    files: ["**/*.ts"],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      "@typescript-eslint/no-floating-promises": [
        "error",
        { allowForKnownSafeCalls: [{ from: "package", package: "node:test", name: "test" }] },
      ],
      "@typescript-eslint/restrict-template-expressions": [
        "error",
        { allow: ["Buffer"] },
      ],
    },
  },
  { ignores: [CONSOLE], languageOptions: { globals: globals.node } },
  { files: [CONSOLE], languageOptions: { globals: globals.browser } },
  // The probes run on whichever Node a project has, and an old one needs a name after `catch`.
  { files: ["**/*.cjs"], rules: { "no-unused-vars": ["error", { caughtErrors: "none" }] } },
];

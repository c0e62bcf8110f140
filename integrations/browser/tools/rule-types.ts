// Writes the TypeScript types of the rules' options. It learns them from the core itself, so a new
// rule needs nothing here: the defaults give the names, and what the core accepts gives the types.

interface Core {
  all_rules(): string;
  check_rule_types(owner: string, rule: string): void;
}

/** A value of each type that an option may have. */
const SAMPLES = { number: 1, boolean: true, null: null, "readonly [number, number]": [1, 1] };

/** `complaint` is the core's error, if any, for another value in the place of `standard`. */
function typeOf(standard: unknown, complaint: (value: unknown) => string | undefined): string {
  if (Array.isArray(standard)) {
    const types = standard.map((element, index) =>
      typeOf(element, (value) => complaint(standard.with(index, value))),
    );
    return `readonly [${types.join(", ")}]`;
  }
  const accepted = Object.entries(SAMPLES).filter(([, sample]) => complaint(sample) === undefined);
  const choices = complaint("?")?.match(/unknown variant `\?`, expected (.*)/)?.[1] ?? "";
  const names = Array.from(choices.matchAll(/`([^`]+)`/g), ([, name]) => JSON.stringify(name));
  const types = [...names, ...accepted.map(([type]) => type)];
  if (types.every((type) => type === "null")) {
    throw new Error(`cannot tell the type of an option: ${complaint("?")}`);
  }
  return types.join(" | ");
}

function interfaceName(rule: string): string {
  return `${rule.replace(/(?:^|[^a-z0-9])(.)/g, (_, first: string) => first.toUpperCase())}Rule`;
}

export function ruleTypes(core: Core): string {
  const rules: { rule: string }[] = JSON.parse(core.all_rules());
  const interfaces = rules.map(({ rule, ...defaults }) => {
    const fields = Object.entries(defaults).map(([option, standard]) => {
      const type = typeOf(standard, (value) => {
        try {
          core.check_rule_types(`${rule}.${option}`, JSON.stringify({ rule, [option]: value }));
          return undefined;
        } catch (error) {
          return String(error);
        }
      });
      return `  /** @default ${JSON.stringify(standard)} */\n  ${option}?: ${type};\n`;
    });
    return `export interface ${interfaceName(rule)} {\n  rule: "${rule}";\n${fields.join("")}}\n`;
  });
  const union = rules.map(({ rule }) => interfaceName(rule)).join(" | ");
  const summary = "/** An update rule with its options. docs/rules.md has the equations. */";
  return `${interfaces.join("\n")}\n${summary}\nexport type Rule = ${union};\n`;
}

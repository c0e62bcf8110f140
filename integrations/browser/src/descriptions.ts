// Groups, tensors and descriptions, on their way to the core and back.

import * as check from "./check.js";
import { all_rules, check_rule_types, ParsedGroup } from "./generated/glue.js";
import type { Rule } from "./generated/rules.js";
import type { Description, FullDescription, Group, Precision, Tensor } from "./types.js";
import { init } from "./wasm.js";

/** Every rule, with its default options. */
export async function rules(): Promise<Required<Rule>[]> {
  await init();
  return JSON.parse(all_rules());
}

/** @internal */
export function parseGroup(owner: string, group: Group): ParsedGroup {
  const { precision = {}, ...options } = check.object(owner, group);
  const [rule, formats] = [check.json(owner, options), check.json(`${owner}.precision`, precision)];
  try {
    return new ParsedGroup(owner, rule, formats);
  } catch (error) {
    // serde loses track of which of a rule's options it is reading, so each is tried alone.
    check_rule_types(owner, JSON.stringify({ rule: options.rule }));
    for (const [key, value] of Object.entries(JSON.parse(rule))) {
      check_rule_types(`${owner}.${key}`, JSON.stringify({ rule: options.rule, [key]: value }));
    }
    throw error;
  }
}

export function tensorsAsJson(tensors: readonly Tensor[]): string[] {
  return check.array("tensors", tensors).map((tensor, at) => check.json(`tensors[${at}]`, tensor));
}

/** The arguments of `Core.create`, and the groups to remove afterwards because they are gaps. @internal */
export function parseDescription(description: Description): {
  parts: [ParsedGroup[], string[], string];
  gaps: number[];
} {
  const keys: (keyof Description)[] = ["groups", "tensors", "options"];
  const { groups, tensors = [], options = {} } = check.object("description", description, keys);
  const listed = check.array("groups", groups);
  const gaps = listed.flatMap((group, number) => (group === null && number > 0 ? [number] : []));
  const parsed = listed.map((group, number) =>
    parseGroup(`groups[${number}]`, (group === null ? listed[0] : group) as Group),
  );
  return { parts: [parsed, tensorsAsJson(tensors), check.json("options", options)], gaps };
}

export function readDescription(json: string): FullDescription {
  const { groups, tensors, options } = JSON.parse(json);
  const flatten = (group: { rule: Rule; precision: Precision } | null): Group | null =>
    group && { ...group.rule, precision: group.precision };
  return { groups: groups.map(flatten), tensors, options };
}

// Reports on their way from the device.

import type { RecordedReport } from "./generated/glue.js";
import type { Session } from "./session.js";
import type { Norms, PendingReport, Report } from "./types.js";

/** `GPUMapMode.READ`, which is not a global in Node. */
const MAP_READ = 0x1;

async function read(session: Session, recorded: RecordedReport): Promise<Report> {
  const buffer = recorded.buffer();
  // This waits a moment, so a submit that follows in the same turn is still in time.
  await session.confirm();
  const [mapping] = await Promise.allSettled([buffer.mapAsync(MAP_READ)]);
  await session.confirm();
  if (mapping.status === "rejected") throw new Error(`the device is lost: ${mapping.reason}`);
  const decoded: [Report, [string, Norms][]] | null = recorded.decode(
    new Uint8Array(buffer.getMappedRange()),
  );
  buffer.unmap();
  if (!decoded)
    throw new Error("the report's encoder has not been submitted, or its submit failed");
  buffer.destroy();
  recorded.free();
  return { ...decoded[0], statistics: new Map(decoded[1]) };
}

export function pendingReport(session: Session, recorded: RecordedReport): PendingReport {
  let report: Promise<Report> | undefined;
  return {
    read(): Promise<Report> {
      report ??= read(session, recorded).catch((error: unknown) => {
        report = undefined;
        throw error;
      });
      return report;
    },
  };
}

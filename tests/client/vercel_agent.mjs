// A tool loop with the defaults of Vercel's AI SDK, which refers to earlier replies by their items' ids.
import { execSync } from "node:child_process";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const shell = tool({
  description: "Run a command.",
  inputSchema: z.object({ command: z.string().max(255) }),
  execute: async ({ command }) => execSync(command).toString(),
});
const model = openai(process.env.OPENAI_MODEL);
await generateText({ model, prompt: process.argv[2], tools: { shell }, stopWhen: stepCountIs(20) });

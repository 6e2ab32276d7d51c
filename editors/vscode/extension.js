const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = vscode.workspace.getConfiguration("ebmdsl").get("command");
  client = new LanguageClient("ebmdsl", { command, args: ["lsp"] }, { documentSelector: [{ language: "ebm" }] });
  return client.start();
};

exports.deactivate = () => client?.stop();

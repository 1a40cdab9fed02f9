package mcp

import (
	"fmt"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandbox/sandbox"
)

// addTools offers every tool to a client.
func (s *Server) addTools(client session) {
	const shared, alone = 1, maxCalls // how many slots a call takes
	reads := &sdk.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	writes := &sdk.ToolAnnotations{OpenWorldHint: new(false)}
	timeouts := fmt.Sprintf("%g seconds, or timeout_seconds, which may be up to %g",
		min(defaultTimeout, s.opts.MaxTimeout).Seconds(), s.opts.MaxTimeout.Seconds())

	addTool(client, &sdk.Tool{
		Name: "run_command",
		Description: "Run a shell command, and get its output and exit status. Each call has a new shell. " +
			"It is killed after " + timeouts + ". To leave a program running, start it as `program >log 2>&1 &`.",
	}, shared, s.runCommand)
	addTool(client, &sdk.Tool{
		Name: "run_code",
		Description: "Run Python or JavaScript as a notebook's cell. " +
			"Variables and imports last between calls, and top-level await works. " +
			"You get what it prints, the value of its last expression, and matplotlib's figures as images. " +
			"It is interrupted after " + timeouts + ".",
	}, shared, s.runCode)
	addTool(client, &sdk.Tool{
		Name: "read_file", Annotations: reads,
		Description: "Read a text file, or some of its lines, or see a PNG, JPEG, GIF or WebP image.",
	}, shared, withFileTimeout(readFile))
	addTool(client, &sdk.Tool{
		Name: "write_file", Annotations: writes,
		Description: "Create or replace a text file, and any directories above it.",
	}, shared, withFileTimeout(s.writeFile))
	addTool(client, &sdk.Tool{
		Name: "edit_file", Annotations: writes,
		Description: "Replace an exact piece of text in a file. It must occur just once, unless replace_all is set.",
	}, shared, withFileTimeout(s.editFile))
	addTool(client, &sdk.Tool{
		Name: "list_files", Annotations: reads,
		Description: "List a directory, with the sizes of its files.",
	}, shared, withFileTimeout(listFiles))
	addTool(client, &sdk.Tool{
		Name: "snapshot", Annotations: &sdk.ToolAnnotations{DestructiveHint: new(false), OpenWorldHint: new(false)},
		Description: "Save the sandbox as it is, before something risky, and get a name for rollback. " +
			"It waits for other calls to end.",
	}, alone, s.takeSnapshot)
	addTool(client, &sdk.Tool{
		Name: "rollback", Annotations: writes,
		Description: "Put the sandbox back as it was at a snapshot, and discard what has been done since. " +
			"It waits for other calls to end.",
	}, alone, s.rollBack)
	addTool(client, &sdk.Tool{
		Name: "show_patch", Annotations: reads,
		Description: "Show how " + sandbox.WorkspaceDir + " differs from the user's checkout as it was copied in, " +
			"as a patch. Only the user can apply it.",
	}, shared, showPatch)
}

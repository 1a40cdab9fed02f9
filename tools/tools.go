package tools

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/sandbox/sandbox"
)

// A Tool is one thing that a model can do.
type Tool struct {
	Name, Description string
	// Schema is the JSON Schema of the arguments, which are an object.
	Schema json.RawMessage
	Effect Effect
	// Call may be used by many goroutines at once. If ctx ends, it stops its work. A failure is a reply too, since the
	// model can act on it.
	Call func(ctx context.Context, arguments json.RawMessage) Reply
}

// An Effect is the most that a tool does, for a framework that asks its user first.
type Effect int

// The effects.
const (
	// Runs means that the tool runs the model's own code, which may reach the hosts that the policy allows.
	Runs Effect = iota
	// Changes means that it changes or removes something in the sandbox.
	Changes
	// Adds means that it only adds something.
	Adds
	// Reads means that it changes nothing.
	Reads
)

// A Reply is what the model reads. Its text is UTF-8, and is cut to [Options.MaxOutput] apart from a few notes.
type Reply struct {
	Text    string
	Images  []Image
	IsError bool
}

// An Image is a PNG, JPEG, GIF or WebP.
type Image struct {
	MIMEType string
	Data     []byte
}

// Tools returns every tool. Offer those that the model should have.
func (s *Set) Tools() []Tool {
	const shared, alone = 1, maxCalls // how many slots a call takes
	timeouts := fmt.Sprintf("%g seconds, or timeout_seconds, which may be up to %g",
		min(defaultTimeout, s.opts.MaxTimeout).Seconds(), s.opts.MaxTimeout.Seconds())

	return []Tool{
		define(s, Tool{
			Name: "run_command",
			Description: "Run a shell command, and get its output and exit status. Each call has a new shell. " +
				"It is killed after " + timeouts + ". To leave a program running, use start_job.",
		}, shared, s.runCommand),
		define(s, Tool{
			Name: "shell",
			Description: "Run a command in a shell that lasts: its directory, variables and functions stay for the next call. " +
				"You get its output and exit status. It has no input, and is stopped after " + timeouts + ".",
		}, shared, s.runInShell),
		define(s, Tool{
			Name:        "start_job",
			Description: "Start a command in the background, such as a server or a long build, and get a number for job_output.",
		}, shared, startJob),
		define(s, Tool{
			Name: "job_output", Effect: Reads,
			Description: "Get what a background command has printed since you last asked, and whether it still runs.",
		}, shared, s.jobOutput),
		define(s, Tool{
			Name: "stop_job", Effect: Changes,
			Description: "Kill a background command, with all that it started.",
		}, shared, stopJob),
		define(s, Tool{
			Name: "run_code",
			Description: "Run Python or JavaScript as a notebook's cell. " +
				"Variables and imports last between calls, and top-level await works. " +
				"You get what it prints, the value of its last expression, and matplotlib's figures as images. " +
				"It is interrupted after " + timeouts + ".",
		}, shared, s.runCode),
		define(s, Tool{
			Name: "read_file", Effect: Reads,
			Description: "Read a text file, or some of its lines, or see a PNG, JPEG, GIF or WebP image.",
		}, shared, withFileTimeout(readFile)),
		define(s, Tool{
			Name: "write_file", Effect: Changes,
			Description: "Create or replace a text file, and any directories above it.",
		}, shared, withFileTimeout(s.writeFile)),
		define(s, Tool{
			Name: "edit_file", Effect: Changes,
			Description: "Replace an exact piece of text in a file. It must occur just once, unless replace_all is set.",
		}, shared, withFileTimeout(s.editFile)),
		define(s, Tool{
			Name: "list_files", Effect: Reads,
			Description: "List a directory, with the sizes of its files.",
		}, shared, withFileTimeout(listFiles)),
		define(s, Tool{
			Name: "glob", Effect: Reads,
			Description: "Find files by name, with a pattern such as **/*.{go,md}. It passes over what git ignores.",
		}, shared, withFileTimeout(glob)),
		define(s, Tool{
			Name: "grep", Effect: Reads,
			Description: "Find the lines that match a regular expression. It passes over binary files, and what git ignores.",
		}, shared, withFileTimeout(grep)),
		define(s, Tool{
			Name: "snapshot", Effect: Adds,
			Description: "Save the sandbox as it is, before something risky, and get a name for rollback. " +
				"It waits for other calls to end.",
		}, alone, s.takeSnapshot),
		define(s, Tool{
			Name: "rollback", Effect: Changes,
			Description: "Put the sandbox back as it was at a snapshot, and discard what has been done since. " +
				"It waits for other calls to end.",
		}, alone, s.rollBack),
		define(s, Tool{
			Name: "show_patch", Effect: Reads,
			Description: "Show how " + sandbox.WorkspaceDir + " differs from the user's checkout as it was copied in, " +
				"as a patch. Only the user can apply it.",
		}, shared, showPatch),
	}
}

package tools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/interpreter"
)

// maxCommand is a little under what Linux allows an argument.
const maxCommand = 120 << 10

type commandInput struct {
	Command string  `json:"command" jsonschema:"a script for bash, or for sh where there is no bash"`
	Dir     string  `json:"dir,omitempty" jsonschema:"the directory to run it in"`
	Stdin   string  `json:"stdin,omitempty" jsonschema:"its standard input, which is otherwise empty"`
	Timeout float64 `json:"timeout_seconds,omitempty" jsonschema:"when it is killed, with all that it started"`
}

// runCommand is the tool run_command.
func (s *Set) runCommand(ctx context.Context, sb sandbox.Sandbox, in commandInput, r *reply) error {
	timeout, err := s.timeout(in.Timeout)
	if err != nil {
		return err
	}
	cmd := sandbox.Cmd{Dir: in.Dir, Timeout: timeout, MaxCapture: r.room}
	if in.Stdin != "" {
		cmd.Stdin = strings.NewReader(in.Stdin)
	}
	result, err := inNewShell(ctx, in.Command, cmd, sb.Exec)
	r.addOutput(result)
	if err == nil {
		r.addExit(sb, result.Exit, timeout)
	}
	return err
}

// inNewShell has run, which is Exec or Start, give a script to bash, or else to sh.
func inNewShell[T any](
	ctx context.Context, script string, cmd sandbox.Cmd, run func(context.Context, sandbox.Cmd) (T, error),
) (result T, _ error) {
	if len(script) > maxCommand {
		return result, fmt.Errorf("the command has %d bytes, and may have %d; put it in a file with write_file, and run that",
			len(script), maxCommand)
	}
	cmd.Args = []string{"bash", "-c", script}
	result, err := run(ctx, cmd)
	if errors.Is(err, sandbox.ErrCommandNotFound) {
		cmd.Args = []string{"sh", "-c", script}
		return run(ctx, cmd)
	}
	return result, err
}

type shellInput struct {
	Command string  `json:"command" jsonschema:"a script for bash, or for sh where there is no bash"`
	Restart bool    `json:"restart,omitempty" jsonschema:"first end the shell and its jobs, and start a new one"`
	Timeout float64 `json:"timeout_seconds,omitempty" jsonschema:"when it is stopped, with all that it started"`
}

// runInShell is the tool shell.
func (s *Set) runInShell(ctx context.Context, sb sandbox.Sandbox, in shellInput, r *reply) error {
	timeout, err := s.timeout(in.Timeout)
	if err != nil {
		return err
	}
	shell := sb.Shell(sandbox.ShellOptions{Name: "tools"})
	if in.Restart {
		if err := shell.Close(ctx); err != nil {
			return err
		}
	}
	result, err := shell.Run(ctx, sandbox.Script{Text: in.Command, Timeout: timeout, MaxCapture: r.room})
	r.addOutput(result)
	if err != nil {
		return err
	}
	r.addExit(sb, result.Exit, timeout)
	if result.LostShell {
		r.note("The shell has ended. The next call gets a new one, without its directory, variables and functions.")
	} else {
		r.note("The shell is in %s.", quoteIfNeeded(shorten(result.Dir, 0, maxNote)))
	}
	return nil
}

func (r *reply) addOutput(result sandbox.Result) {
	r.add("", string(result.Stdout), result.StdoutDropped)
	r.add("stderr", string(result.Stderr), result.StderrDropped)
}

// addExit says how a command ended, which had that timeout.
func (r *reply) addExit(sb sandbox.Sandbox, result sandbox.Exit, timeout time.Duration) {
	switch {
	case result.TimedOut:
		r.fail("The command was killed after %v. "+
			"Give a larger timeout_seconds, or run it in the background.", timeout)
	case result.OutOfMemory:
		r.fail("The command was killed for lack of memory. The sandbox has %d MiB, so work on less at a time.",
			sb.Info().Limits.Memory>>20)
	case result.Signal != 0:
		r.fail("The command was killed by %v.", result.Signal)
	default:
		r.note("Exit status %d.", result.ExitCode)
		r.failed = result.ExitCode != 0
	}
}

type codeInput struct {
	Code     string  `json:"code" jsonschema:"the cell"`
	Language string  `json:"language,omitempty" jsonschema:"python by default; javascript, typescript or bash"`
	Restart  bool    `json:"restart,omitempty" jsonschema:"first discard this language's variables and end its programs"`
	Timeout  float64 `json:"timeout_seconds,omitempty" jsonschema:"when it is interrupted"`
}

// runCode is the tool run_code.
func (s *Set) runCode(ctx context.Context, sb sandbox.Sandbox, in codeInput, r *reply) error {
	timeout, err := s.timeout(in.Timeout)
	if err != nil {
		return err
	}
	notebook, err := contextFor(ctx, sb, interpreter.Language(strings.ToLower(in.Language)))
	if err != nil {
		return err
	}
	if in.Restart {
		if err := notebook.Restart(ctx); err != nil {
			return err
		}
	}
	run, err := notebook.Run(ctx, in.Code, interpreter.RunOptions{Timeout: timeout})
	r.addExecution(run)
	switch {
	case errors.Is(err, interpreter.ErrRestarted):
		return fmt.Errorf("%w\nRun your imports and definitions again", err)
	case errors.Is(err, context.DeadlineExceeded) && run.Count > 0:
		r.fail("The cell was interrupted after %v, and the variables are kept. "+
			"Give a larger timeout_seconds, or do less in one cell.", timeout)
	case err != nil:
		return err
	case len(r.sections) == 0:
		r.note("The cell ran, and showed nothing.")
	}
	return nil
}

// contextFor returns the interpreter context for a language, and starts it if need be. A set does not
// cache contexts, so contextFor finds whatever a rollback or a resume has brought back.
func contextFor(ctx context.Context, sb sandbox.Sandbox, language interpreter.Language) (*interpreter.Context, error) {
	name := "mcp-" + string(cmp.Or(language, interpreter.Python))
	notebook, err := interpreter.Start(ctx, sb, interpreter.Options{Name: name, Language: language})
	if errors.Is(err, sandbox.ErrExists) {
		return interpreter.Open(ctx, sb, name)
	}
	return notebook, err
}

// addExecution adds a cell's output, results and exception to the reply.
func (r *reply) addExecution(run interpreter.Execution) {
	r.add("", run.Stdout, run.StdoutDropped)
	r.add("stderr", run.Stderr, run.StderrDropped)
	var displayed []string
	var value string
	for _, result := range run.Results {
		text := cmp.Or(result.Markdown, result.Text)
		if result.IsMain {
			value = text
		} else {
			displayed = append(displayed, text)
		}
		if len(result.PNG) > 0 {
			r.addImage(result.PNG)
		} else if len(result.JPEG) > 0 {
			r.addImage(result.JPEG)
		}
	}
	r.add("displayed", strings.Join(displayed, "\n"), 0)
	r.add("value", value, 0)
	if run.ResultsDropped > 0 {
		r.note("%d more results were left out; display fewer.", run.ResultsDropped)
	}
	if run.Error != nil {
		r.failed = true
		r.add("error", cmp.Or(run.Error.Traceback, run.Error.Error()), 0)
	}
}

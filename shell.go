package sandbox

import (
	"context"
	"io"
	"maps"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/provider"
)

// A Shell is a long-lived bash, or sh where there is no bash. Its directory, variables and functions last from one call
// to the next. It is only a name: the shell starts at the first call, and the same name finds it again, also in a
// [Connection], and after a memory resume, a fork or an adoption.
//
// Calls to one shell run one at a time.
type Shell struct {
	guest *guest
	opts  ShellOptions
}

// ShellOptions say which shell is meant, and how it starts if it is not running.
type ShellOptions struct {
	// Name tells a sandbox's shells apart. It may be empty.
	Name string
	// Env, Dir and User are as in a [Cmd]. A running shell keeps its own directory and user.
	Env       map[string]string
	Dir, User string
}

// A Script is one call to a [Shell]. Its input is empty.
type Script struct {
	Text string
	// Stdout, Stderr and MaxCapture are as in a [Cmd]. What a background job prints after its call is dropped.
	Stdout, Stderr io.Writer
	MaxCapture     int
	// Timeout, if set, is when the call is stopped, with the programs that it started. The shell and the background
	// jobs of earlier calls go on.
	Timeout time.Duration
}

const maxShellName = 256

func (g *guest) Shell(opts ShellOptions) Shell {
	opts.Env = maps.Clone(opts.Env)
	return Shell{g, opts}
}

// Run runs a script, and waits for it. It passes the gate as the command `sh -c TEXT`, with the Op "shell". If ctx ends
// first, the call is stopped as at its timeout. [Exit.Dir] is the shell's directory afterwards.
//
// If the script ends the shell, as `exit` and `set -e` do, the next call gets a new one with the same directory and
// variables and, in bash, functions. `set -e` lasts for one call.
func (s Shell) Run(ctx context.Context, script Script) (Result, error) {
	return s.call(ctx, provider.ShellCall{Name: s.opts.Name}, script)
}

// Close ends the shell and all that it has started. A later call starts afresh.
func (s Shell) Close(ctx context.Context) error {
	_, err := s.call(ctx, provider.ShellCall{Name: s.opts.Name, Ends: true}, Script{Text: "exit"})
	return err
}

func (s Shell) call(ctx context.Context, call provider.ShellCall, script Script) (Result, error) {
	if len(call.Name) > maxShellName {
		return Result{}, errs.Invalidf("shell", "a shell's name may have %d bytes", maxShellName)
	}
	if err := s.guest.require(provider.Subprocesses); err != nil {
		return Result{}, err
	}
	return s.guest.Exec(ctx, Cmd{
		Args: []string{"sh", "-c", script.Text}, Env: s.opts.Env, Dir: s.opts.Dir, User: s.opts.User,
		Stdout: script.Stdout, Stderr: script.Stderr, MaxCapture: script.MaxCapture, Timeout: script.Timeout,
		shell: &call,
	})
}

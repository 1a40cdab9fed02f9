//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/nested"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

// defaultPath is PATH for an image that sets none.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// spawn starts a command, after waiting until the guest is not frozen.
func (a *agent) spawn(ctx context.Context, cmd provider.Command, stdout, stderr io.Writer) (proctable.Child, error) {
	if cmd.Shell != nil {
		return a.spawnInShell(ctx, cmd, stdout, stderr)
	}
	var c *child
	err := a.barrier.run(ctx, func() (err error) {
		c, err = a.startChild(cmd, stdout, stderr)
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// startChild resolves the command's user, directory, environment and program, and starts it in a new session.
func (a *agent) startChild(cmd provider.Command, stdout, stderr io.Writer) (_ *child, err error) {
	d := a.defaults.Load()
	user, err := d.resolveUser(cmd.User)
	if err != nil {
		return nil, err
	}
	dir := d.dir
	if cmd.Dir != "" {
		dir = fileops.Files{Dir: d.dir}.Abs(cmd.Dir)
	}
	env := environment(d, cmd, user)
	program, err := queryAs(user, func() (string, error) { return findProgram(cmd.Args[0], dir, env["PATH"]) })
	if err != nil {
		return nil, err
	}
	files, err := moveToFiles(env, cmd.SecretFiles, user)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			files.remove()
		}
	}()
	streams, err := openStdio(cmd, user)
	if err != nil {
		return nil, err
	}
	defer streams.closeChildEnds()

	attr := &syscall.ProcAttr{Dir: dir, Files: streams.childEnds[:], Sys: &syscall.SysProcAttr{
		Credential: user.credential(), Setsid: true, Setctty: cmd.Terminal != nil,
	}}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		attr.Env = append(attr.Env, name+"="+env[name])
	}
	p, err := a.forker.fork(program, cmd.Args, attr, d.maxProcesses)
	if err != nil {
		streams.closeAgentEnds()
		return nil, explainFork(cmd.Args[0], err)
	}
	a.noteCommand()
	a.forker.signalOnRestore(p, unix.Signal(cmd.OnRestore))
	c := newChild(a.forker, p, streams, stdout, stderr)
	c.secretFiles = files
	if cmd.Terminal != nil && !cmd.Input {
		_ = c.CloseInput() // the command may be over already
	}
	return c, nil
}

// environment returns a command's variables. The command's own override the defaults, and both override the agent's.
func environment(d *defaults, cmd provider.Command, user identity) map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": user.home}
	if cmd.Terminal != nil {
		env["TERM"] = "xterm-256color"
	}
	maps.Copy(env, d.env)
	maps.Copy(env, cmd.Env)
	if d.forContainers {
		nested.AddVariables(env)
	}
	return env
}

// findProgram returns the path of the program that name means to a shell whose directory is dir and whose PATH is
// path. It also checks dir, since a failed fork would not say whether the program or the directory was missing.
// If the only match is not executable, findProgram returns that match, so that the fork fails with the right error.
func findProgram(name, dir, path string) (string, error) {
	if _, err := os.Stat(dir + "/."); err != nil {
		return "", fmt.Errorf("working directory %q: %w", dir, fileops.Cause(err))
	}
	from := fileops.Files{Dir: dir}
	if strings.Contains(name, "/") {
		if _, err := os.Stat(from.Abs(name)); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
			return "", fmt.Errorf("%w: %q", provider.ErrCommandNotFound, name)
		}
		return from.Abs(name), nil
	}
	var notExecutable string
	for _, entry := range filepath.SplitList(path) {
		candidate := from.Abs(filepath.Join(entry, name))
		info, err := os.Stat(candidate)
		switch {
		case err != nil || info.IsDir():
		case info.Mode()&0o111 != 0:
			return candidate, nil
		case notExecutable == "":
			notExecutable = candidate
		}
	}
	if notExecutable != "" {
		return notExecutable, nil
	}
	return "", fmt.Errorf("%w: %q is not in PATH (%s)", provider.ErrCommandNotFound, name, path)
}

// explainFork turns the errno of a failed fork into an error of package provider.
func explainFork(name string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("%w: the interpreter or loader that %q needs is missing", provider.ErrCommandNotFound, name)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.ENOEXEC),
		errors.Is(err, unix.EISDIR), errors.Is(err, unix.ETXTBSY):
		return fmt.Errorf("%w: %q: %w", provider.ErrNotExecutable, name, err)
	case errors.Is(err, unix.EAGAIN):
		return fmt.Errorf("%w: the sandbox has too many processes to start %q", provider.ErrLimit, name)
	case errors.Is(err, unix.E2BIG):
		return fmt.Errorf("%w: the arguments or environment of %q are too long", provider.ErrLimit, name)
	}
	return fmt.Errorf("start %q: %w", name, err)
}

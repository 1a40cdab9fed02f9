//go:build linux

// Package bubblewrap is a whole provider, to start your own from. It uses only the
// public API, and passes the conformance suite from a module of its own.
//
// The provider has no limits and no seccomp filter, and the guest runs with the caller's
// user id. Do not rely on it to contain untrusted code.
package bubblewrap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/agent"
)

// Provider runs copies of root directories under bwrap.
type Provider struct{}

// Name implements [provider.Provider].
func (Provider) Name() string { return "bubblewrap" }

// Isolation implements [provider.Provider].
func (Provider) Isolation() provider.Isolation { return provider.Container }

// Probe declares only the features that pass the conformance suite. The library refuses a spec that needs more.
func (Provider) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	version, err := exec.CommandContext(ctx, "bwrap", "--version").Output()
	if err != nil {
		return provider.Capabilities{}, &provider.Obstacle{Reason: err.Error(), Remedy: "install bubblewrap"}
	}
	_, err = agent.Locate(ctx, "", dirs.Cache)
	return provider.Capabilities{
		Version: strings.TrimSpace(string(version)),
		Features: []provider.Feature{
			provider.DirImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports,
		},
	}, err
}

// Start makes the agent process 1 of a guest, and lets package agent do the rest.
func (Provider) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	program, err := agent.Locate(ctx, "", cfg.Dirs.Cache)
	if err != nil {
		return nil, err
	}
	root := filepath.Join(cfg.Dirs.Work, "root")
	if err := copyImage(ctx, strings.TrimPrefix(cfg.Image, "dir:"), root); err != nil {
		return nil, err
	}
	hosts := filepath.Join(cfg.Dirs.Work, "hosts")
	if err := os.WriteFile(hosts, []byte("127.0.0.1 localhost sandbox\n"), 0o644); err != nil {
		return nil, err
	}
	stream, stop, err := startProcess(exec.Command("bwrap", //nolint:noctx // the context bounds only the start
		"--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--hostname", "sandbox", "--cap-add", "ALL",
		"--die-with-parent", "--as-pid-1", "--clearenv",
		"--bind", root, "/", "--proc", "/proc", "--remount-ro", "/proc",
		"--dev", "/dev", "--perms", "1777", "--dir", "/tmp",
		"--ro-bind", hosts, "/etc/hosts", "--ro-bind", program, "/dev/.agent", "/dev/.agent", "serve"))
	if err != nil {
		return nil, err
	}
	instance, err := agent.Connect(ctx, stream, agent.Options{
		Info: provider.Info{Dir: filepath.Join("/", cfg.Dir)}, Env: cfg.Env, Observe: cfg.Observe, Stop: stop,
	})
	if err != nil {
		return nil, err
	}
	return instance, nil
}

// Reclaim has nothing to do, since all that a guest holds is in its work directory.
func (Provider) Reclaim(context.Context, provider.Dirs) error { return nil }

// copyImage copies the root directory from to the new directory to, which the guest may then change.
func copyImage(ctx context.Context, from, to string) error {
	if _, err := os.Stat(from); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", provider.ErrImageNotFound, from)
	}
	if output, err := exec.CommandContext(ctx, "cp", "-a", from, to).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", provider.ErrBadImage, output)
	}
	return nil
}

// pipes joins a command's standard output and standard input into one stream.
type pipes struct {
	io.ReadCloser
	io.WriteCloser
}

// Close closes both pipes, even if closing the first one fails.
func (p pipes) Close() error {
	readErr := p.ReadCloser.Close()
	writeErr := p.WriteCloser.Close()
	return errors.Join(readErr, writeErr)
}

// startProcess starts cmd. It returns a stream to the command's input and output, and a
// function that kills the command, waits for it, and returns its standard error as an error.
func startProcess(cmd *exec.Cmd) (stream pipes, stop func() error, err error) {
	if stream.WriteCloser, err = cmd.StdinPipe(); err != nil {
		return pipes{}, nil, err
	}
	if stream.ReadCloser, err = cmd.StdoutPipe(); err != nil {
		return pipes{}, nil, err
	}
	var stderr strings.Builder
	cmd.Stderr = &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}

	started := make(chan error)
	killed := make(chan struct{})
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		runtime.LockOSThread() // bwrap dies with the thread that started it
		err := cmd.Start()
		started <- err
		if err != nil {
			return
		}
		// Wait frees the process id for reuse, so it must come after the kill.
		<-killed
		_ = cmd.Wait() // stderr says more than the exit status
	}()
	if err := <-started; err != nil {
		return pipes{}, nil, err
	}

	stop = func() error {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // the whole group, which may have ended
		close(killed)
		<-ended
		if stderr.Len() > 0 {
			return errors.New(stderr.String())
		}
		return nil
	}
	return stream, stop, nil
}

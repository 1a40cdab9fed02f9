package ssh

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandbox/sandbox"
)

// findShell sets SHELL to the user's login shell, or to the best that the image has. sshd gives commands that shell
// too.
const findShell = `user=$(id -un 2>/dev/null); SHELL=$(grep "^$user:" /etc/passwd 2>/dev/null | cut -d: -f7 2>/dev/null)
case $SHELL in *sh) [ -x "$SHELL" ];; *) false;; esac || SHELL=$(command -v bash || echo /bin/sh)
export SHELL USER="$user" LOGNAME="$user"
`

// hangUpTimeout bounds the call that tells a command that its client has gone.
const hangUpTimeout = 5 * time.Second

// statusNotStarted is the exit status of a command that could not be run, as it is in OpenSSH.
const statusNotStarted = 255

// A session is one channel, which runs one command or serves SFTP.
type session struct {
	guest   sandbox.Guest
	channel ssh.Channel
	// cmd gathers what the client asks for before the start.
	cmd sandbox.Cmd
	// hasStarted is set by the request that starts the work, and process then too unless that is SFTP.
	hasStarted bool
	process    *sandbox.Process
	work       sync.WaitGroup
}

func serveSession(ctx context.Context, guest sandbox.Guest, user string, asked ssh.NewChannel) {
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	s := &session{guest: guest, channel: channel, cmd: sandbox.Cmd{User: user, Env: map[string]string{}, Label: "ssh"}}
	for request := range requests {
		start, isKnown := s.handle(ctx, request)
		_ = request.Reply(isKnown, nil) // the client may have gone
		if start != nil {
			s.hasStarted = true
			start(ctx)
		}
	}
	s.hangUp(ctx)
	s.work.Wait()
}

// handle acts on a request, and reports whether it could. If the request starts the session's work, the caller does
// that with start, after its reply.
func (s *session) handle(ctx context.Context, request *ssh.Request) (start func(context.Context), isKnown bool) {
	var text struct{ Value string }
	parse := func(into any) bool { return ssh.Unmarshal(request.Payload, into) == nil }
	switch kind := request.Type; {
	case kind == "window-change" && s.process != nil:
		var size struct{ Cols, Rows, Width, Height uint32 }
		return nil, parse(&size) && s.process.Resize(ctx, windowSize(size.Rows, size.Cols)) == nil
	case kind == "signal" && s.process != nil:
		return nil, parse(&text) && s.process.Signal(ctx, signalNamed(text.Value)) == nil
	case s.hasStarted:
	case kind == "env":
		var variable struct{ Name, Value string }
		if parse(&variable) {
			s.cmd.Env[variable.Name] = variable.Value
			return nil, true
		}
	case kind == "pty-req":
		return nil, s.askForTerminal(request.Payload)
	case kind == "shell":
		s.cmd.Args = []string{"/bin/sh", "-c", findShell + `exec "$SHELL" -l`}
		return s.startCommand, true
	case kind == "exec" && parse(&text):
		s.cmd.Args = []string{"/bin/sh", "-c", findShell + `exec "$SHELL" -c "$1"`, "sh", text.Value}
		return s.startCommand, true
	case kind == "subsystem" && parse(&text) && text.Value == "sftp":
		return s.startSFTP, true
	}
	return nil, false
}

func (s *session) askForTerminal(payload []byte) (isValid bool) {
	var asked struct {
		Term                      string
		Cols, Rows, Width, Height uint32
		Modes                     string
	}
	if ssh.Unmarshal(payload, &asked) != nil {
		return false
	}
	s.cmd.Terminal = new(windowSize(asked.Rows, asked.Cols))
	if asked.Term != "" {
		s.cmd.Env["TERM"] = asked.Term
	}
	return true
}

// windowSize stands in for the size of a client that has no terminal itself.
func windowSize(rows, cols uint32) sandbox.WindowSize {
	if rows == 0 || cols == 0 {
		return sandbox.WindowSize{Rows: 24, Cols: 80}
	}
	return sandbox.WindowSize{Rows: uint16(rows), Cols: uint16(cols)}
}

// signalNamed returns the signal whose name is "SIG" and name, or zero.
func signalNamed(name string) sandbox.Signal {
	for sig := sandbox.Signal(1); sig < 32; sig++ {
		if sig.String() == "SIG"+name {
			return sig
		}
	}
	return 0
}

func (s *session) startCommand(ctx context.Context) {
	s.cmd.Stdin = s.channel
	s.cmd.Stdout, s.cmd.Stderr = dropOnError{s.channel}, dropOnError{s.channel.Stderr()}
	p, err := s.guest.Start(ctx, s.cmd)
	if err != nil {
		s.fail(err)
		return
	}
	s.process = p
	s.work.Go(func() {
		if result, err := p.Wait(ctx); err != nil {
			s.fail(err)
		} else {
			s.exit(result.ExitCode)
		}
	})
}

func (s *session) startSFTP(ctx context.Context) {
	s.work.Go(func() {
		if err := serveSFTP(ctx, s.guest, s.cmd.User, s.channel); err != nil {
			s.fail(err)
			return
		}
		s.exit(0)
	})
}

func (s *session) fail(err error) {
	fmt.Fprintf(s.channel.Stderr(), "%v\r\n", err)
	s.exit(statusNotStarted)
}

// exit ends the channel. The client may have gone.
func (s *session) exit(status int) {
	_ = s.channel.CloseWrite()
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(status)}))
	s.channel.Close()
}

// hangUp follows the channel's end. As under sshd, a terminal's command gets SIGHUP, and any other only its input's
// end.
func (s *session) hangUp(ctx context.Context) {
	if s.process == nil {
		return
	}
	defer s.process.Detach()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), hangUpTimeout)
	defer cancel()
	if s.cmd.Terminal != nil {
		_ = s.process.Signal(ctx, sandbox.SIGHUP) // it has usually exited
	} else {
		_ = s.process.CloseInput(ctx)
	}
}

// dropOnError discards the output for a client that has gone. An error would kill the command with all that it has
// started, which may be meant to last.
type dropOnError struct{ to io.Writer }

func (d dropOnError) Write(p []byte) (int, error) {
	_, _ = d.to.Write(p)
	return len(p), nil
}

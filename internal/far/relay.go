// Package far is the far side of a remote provider: it starts engines, and caches trees by their contents.
//
// Two processes do that. The relay is what the near side's command runs, and lasts for one connection. The holder has
// left the login, and lasts for one session: it owns the session's sandbox while connections come and go. The far side
// never has a manager, a gateway or a key.
package far

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"syscall"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/background"
	"github.com/sandbox/sandbox/internal/sys/localsock"
)

// stateName is the directory, in the far user's state directory, that has the far side's own.
const stateName = "remote"

// HolderVariable tells a process that it is a holder, and gives it the near side's greeting.
const HolderVariable = "SANDBOX_HOLDS_SESSION"

var validSession = regexp.MustCompile(`^[A-Z2-7]{26}$`)

// openState returns the directory of the leases of remote sandboxes. No manager recovers those, since only their near
// side can save their files. The cache is the one that the far user's own sandboxes have.
func openState() (*state.Dir, error) {
	path, err := state.Default()
	if err != nil {
		return nil, err
	}
	users, err := state.Open(path, "")
	if err != nil {
		return nil, err
	}
	return state.Open(filepath.Join(users.Path, stateName), users.Cache)
}

func socketOf(dir *state.Dir, session string) string {
	return filepath.Join(dir.Path, "sessions", session)
}

// Relay greets the near side, and then joins in and out to the session's holder, until either ends. A new session's
// holder is this very command line, with [HolderVariable] set.
func Relay(ctx context.Context, in io.Reader, out io.Writer) error {
	from := bufio.NewReader(in)
	var holder net.Conn
	err := via.AnswerGreeting(from, out, func(hello via.Hello) (err error) {
		holder, err = reachHolder(ctx, hello)
		return err
	})
	if err != nil {
		return err
	}
	defer holder.Close()
	go func() {
		defer holder.Close()
		_, _ = io.Copy(holder, from) // whatever ends it, the near side connects again if it can
	}()
	_, _ = io.Copy(out, holder) // likewise
	return nil
}

func reachHolder(ctx context.Context, hello via.Hello) (net.Conn, error) {
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("the command leads to %s, and must lead to Linux", runtime.GOOS)
	}
	if !validSession.MatchString(hello.Session) {
		return nil, fmt.Errorf("%.40q is not a session's id", hello.Session)
	}
	dir, err := openState()
	if err != nil {
		return nil, err
	}
	socket := socketOf(dir, hello.Session)
	if hello.IsNew {
		if err := startHolder(socket, hello); err != nil {
			return nil, err
		}
	}
	conn, err := localsock.Dial(ctx, socket)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		os.Remove(socket) // which a holder that was killed has left
		return nil, errors.New("the session has ended there: it was killed, its machine restarted, or it gave up waiting")
	}
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// startHolder gives the holder a socket that listens already, so that there is nothing to wait for.
func startHolder(socket string, hello via.Hello) error {
	if err := os.MkdirAll(filepath.Dir(socket), 0o700); err != nil {
		return err
	}
	listener, err := localsock.Listen("unix", socket)
	if err != nil {
		return err
	}
	defer listener.Close()
	file, err := listener.File()
	if err != nil {
		return err
	}
	defer file.Close()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	greeting, err := json.Marshal(hello)
	if err != nil {
		return err
	}
	holder := &exec.Cmd{
		Path: self, Args: os.Args, Env: append(os.Environ(), HolderVariable+"="+string(greeting)),
		Stdin: file, SysProcAttr: background.Attributes(),
	}
	return holder.Start()
}

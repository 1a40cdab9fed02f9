package pod

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
)

var (
	// agentSocket is where the link listens for the agent. It is abstract, so that both containers can reach it, and
	// is closed before any command runs.
	agentSocket = &net.UnixAddr{Net: "unix", Name: "@sandbox-link"}
	// hostSocket is where the link listens for the host. Only the link's container has that file.
	hostSocket = &net.UnixAddr{Net: "unix", Name: "/dev/.sandbox-host"}
)

// Run plays one role. args follow "pod" in [podconfig.Settings.Command] or [podconfig.ConnectCommand].
func Run(args []string) error {
	if len(args) == 1 && args[0] == "connect" {
		return connect()
	}
	if len(args) != 2 {
		return fmt.Errorf("%s: the agent takes a role and its settings", podconfig.Mismatched)
	}
	s, err := podconfig.ParseSettings(args[1])
	if err != nil {
		return err
	}
	switch args[0] {
	case "link":
		return link(s)
	case "prepare":
		return prepare(s)
	case "serve":
		return serve(s)
	}
	return fmt.Errorf("%s: the agent has no role %q", podconfig.Mismatched, args[0])
}

// prepare is the role that runs before anything of the user's image does.
func prepare(s podconfig.Settings) error {
	if err := installAgent(); err != nil {
		return err
	}
	return isolate(s.Canary)
}

// installAgent copies the agent into the volume that the user's container shares.
func installAgent() error {
	from, err := os.Open(podconfig.Program)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(podconfig.SharedDir+podconfig.Program, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	if _, err := io.Copy(to, from); err != nil {
		to.Close()
		return err
	}
	return to.Close()
}

// connect is the role that joins its standard streams, which lead to the host, to the link.
func connect() error {
	conn, err := net.DialUnix("unix", nil, hostSocket)
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{os.Stdin}) // both ends notice a failure
		conn.Close()
	}()
	_, err = io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{conn})
	if errors.Is(err, net.ErrClosed) { // the host has closed its side
		return nil
	}
	return err
}

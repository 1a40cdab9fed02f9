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
	// agentSocket is abstract, so that both containers have it. It is closed before any command runs.
	agentSocket = &net.UnixAddr{Net: "unix", Name: "@sandbox-link"}
	// hostSocket is the link's alone.
	hostSocket = &net.UnixAddr{Net: "unix", Name: "/dev/.sandbox-host"}
)

// Run takes the arguments that follow "pod" in [podconfig.Settings.Command] or [podconfig.ConnectCommand].
func Run(args []string) error {
	if len(args) == 1 && args[0] == "connect" {
		return connect()
	}
	if len(args) != 2 {
		return fmt.Errorf("%s: it takes a role and its settings", podconfig.Mismatched)
	}
	s, err := podconfig.ParseSettings(args[1])
	if err != nil {
		return err
	}
	switch args[0] {
	case "link":
		return link(s)
	case "prepare":
		return errors.Join(install(), isolate(s.Canary))
	case "serve":
		return serve(s)
	}
	return fmt.Errorf("%s: it has no role %q", podconfig.Mismatched, args[0])
}

func install() error {
	from, err := os.Open(podconfig.Program)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(podconfig.SharedDir+podconfig.Program, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}

// connect joins the host's exec stream to the link.
func connect() error {
	conn, err := net.DialUnix("unix", nil, hostSocket)
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{os.Stdin}) // either end finds out by itself
		conn.Close()
	}()
	if _, err := io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{conn}); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

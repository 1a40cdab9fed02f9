package pod

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
)

var (
	// agentSocket is abstract, so that both containers have it. It is closed before any command runs.
	agentSocket = &net.UnixAddr{Net: "unix", Name: "@sandbox-link"}
	// hostSocket is the link's alone.
	hostSocket = &net.UnixAddr{Net: "unix", Name: "/dev/.sandbox-host"}
)

// Run takes the arguments that follow "pod" in [Settings.Command].
func Run(args []string) error {
	var s Settings
	if len(args) != 2 || json.Unmarshal([]byte(args[1]), &s) != nil {
		return errors.New("these are not the library's arguments")
	}
	switch args[0] {
	case "link":
		return link(s)
	case "prepare":
		return errors.Join(install(), isolate(s.Canary))
	case "connect":
		return connect()
	case "serve":
		return serve(s)
	}
	return fmt.Errorf("unknown role %q; build the agent's image from the library's version", args[0])
}

func install() error {
	from, err := os.Open(Program)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(SharedDir+Program, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o755)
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

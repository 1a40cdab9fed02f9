package pod

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/guest/copies"
	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
)

// serve is the role that runs the agent in the user's image.
func serve(s podconfig.Settings) error {
	if os.Getpid() != 1 {
		return errors.New("refusing to serve outside a sandbox")
	}
	if err := setUpContainer(); err != nil {
		return err
	}
	stream, err := dialLink()
	if err != nil {
		return err
	}
	tunRequests, err := dialLink()
	if err != nil {
		return err
	}
	opts := guest.Options{
		Copies:    &copies.Layers{FindHoles: !s.SharesKernel},
		Gauge:     findGauge(s),
		KillAbove: s.Memory,
		OpenTUN:   func() (*os.File, error) { return requestTUN(tunRequests) },
	}
	return guest.Serve(stream, opts)
}

// setUpContainer provides the files and resource limits that other engines provide from outside the guest.
func setUpContainer() error {
	for name, text := range stub.Files {
		_ = os.WriteFile(name, []byte(text), 0o644) // if a file cannot be changed, the kubelet's version will do
	}
	if err := os.Mkdir("/tmp", 0o700); err == nil {
		_ = os.Chmod("/tmp", fs.ModeSticky|0o777) // this cannot fail on a directory that the agent has just made
	}
	var openFiles unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &openFiles); err != nil {
		return err
	}
	noCoreDumps := unix.Rlimit{Cur: stub.NoCoreDumps, Max: stub.NoCoreDumps}
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &noCoreDumps) // the hard limit may be zero already
	maxOpenFiles := min(openFiles.Max, stub.MaxOpenFiles)
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: maxOpenFiles, Max: maxOpenFiles})
}

// dialLink connects to the link, whose container may start later than the agent's.
func dialLink() (*net.UnixConn, error) {
	deadline := time.Now().Add(time.Minute)
	for {
		conn, err := net.DialUnix("unix", nil, agentSocket)
		if err == nil {
			return conn, nil
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("the link did not start: %w", err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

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

// serve is the agent, in the user's image.
func serve(s podconfig.Settings) error {
	if os.Getpid() != 1 {
		return errors.New("refusing to serve outside a sandbox")
	}
	if err := furnish(); err != nil {
		return err
	}
	stream, err := dialLink()
	if err != nil {
		return err
	}
	requests, err := dialLink()
	if err != nil {
		return err
	}
	opts := guest.Options{
		Copies: &copies.Layers{FindHoles: !s.SharesKernel}, Gauge: findGauge(s), ShedAbove: s.Memory,
		OpenTUN: func() (*os.File, error) { return requestDevice(requests) },
	}
	return guest.Serve(stream, opts)
}

// furnish does what other engines do from outside.
func furnish() error {
	for name, text := range stub.Files {
		_ = os.WriteFile(name, []byte(text), 0o644) // the kubelet's will do, if they cannot be changed
	}
	if err := os.Mkdir("/tmp", 0o700); err == nil {
		_ = os.Chmod("/tmp", fs.ModeSticky|0o777) // it has just been made
	}
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	most := min(files.Max, stub.MaxOpenFiles)
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{Cur: stub.NoCoreDumps, Max: stub.NoCoreDumps}) // it may be zero already
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: most, Max: most})
}

func dialLink() (*net.UnixConn, error) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		conn, err := net.DialUnix("unix", nil, agentSocket)
		if err == nil {
			return conn, nil
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("the link did not start: %w", err)
		}
	}
}

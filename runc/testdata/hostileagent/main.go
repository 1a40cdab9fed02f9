//go:build linux

// Hostileagent is an agent that behaves until it is asked to run "turn:MANNER!".
package main

import (
	"encoding/binary"
	"io"
	"log"
	"os"
	"regexp"
	"time"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/guest"
)

const (
	frameOpen = 1
	framePart = 0x82
)

func main() {
	switch {
	case len(os.Args) == 1:
		exit(supervisor.Hook())
	case os.Args[1] == "supervise":
		exit(supervisor.Run())
	}
	exit(guest.Serve(new(stream), guest.Options{}))
}

func exit(err error) {
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

type stream struct{}

var cue = regexp.MustCompile(`turn:([a-z-]+)!`)

func (*stream) Write(p []byte) (int, error) { return os.Stdout.Write(p) }

func (*stream) Read(p []byte) (int, error) {
	n, err := os.Stdin.Read(p)
	if match := cue.FindSubmatch(p[:n]); match != nil {
		turn(os.Stdout, string(match[1]))
	}
	return n, err
}

func frame(typ byte, stream uint32, size int) []byte {
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(typ)<<24|uint32(size)), stream)
	return append(header, make([]byte, size+1)...)
}

func turn(w io.Writer, manner string) {
	const call = 3 // the host's second, after the setup
	for i := uint32(1); ; i++ {
		switch manner {
		case "malformed":
			_, _ = w.Write([]byte("\x7f\x00\x00\x04 not a frame at all"))
		case "oversized":
			_, _ = w.Write(frame(framePart, call, 1<<24-1))
		case "endless-answer":
			_, _ = w.Write(frame(framePart, call, 32<<10))
		case "endless-streams":
			_, _ = w.Write(frame(frameOpen, 2*i, 0))
		case "endless-strays":
			_, _ = w.Write(frame(framePart, 1, 32<<10))
		default:
			time.Sleep(time.Hour)
		}
	}
}

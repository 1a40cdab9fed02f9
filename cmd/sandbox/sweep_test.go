//go:build linux

package main

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// forms returns a value as it is, and in base64 at each alignment.
func forms(value string) [][]byte {
	all := [][]byte{[]byte(value)}
	for skip := range 3 {
		all = append(all, base64.StdEncoding.AppendEncode(nil, []byte(value[skip:skip+(len(value)-skip)/3*3])))
	}
	return all
}

// A sweep reads, from the host, all the memory and files that a sandbox has.
type sweep struct {
	wanted map[string]string
	found  map[string]bool
}

func (s sweep) read(from io.ReaderAt, start, end int64) {
	const step, overlap = 1 << 20, 256
	buf := make([]byte, step+overlap)
	for ; start < end; start += step {
		n, _ := from.ReadAt(buf[:min(end-start, step+overlap)], start) // some mappings cannot be read
		for name, value := range s.wanted {
			s.found[name] = s.found[name] ||
				slices.ContainsFunc(forms(value), func(form []byte) bool { return bytes.Contains(buf[:n], form) })
		}
	}
}

func (s sweep) file(path string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err != nil {
			return
		}
		end, _ = file.Seek(start, unix.SEEK_HOLE)
		s.read(file, start, end)
	}
}

func (s sweep) process(pid int) {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return
	}
	defer memory.Close()
	for line := range strings.Lines(testenv.ReadProc(pid, "maps")) {
		var start, end int64
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err == nil && access == "rw-p" {
			s.read(memory, start, end)
		}
	}
	// gVisor keeps a guest's memory and files in these.
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasSuffix(target, "(deleted)") {
			s.file(path)
		}
	}
}

func TestNoSecretIsInTheGuest(t *testing.T) {
	w := startWeb(t, nil)
	// Each process stays, with all that it sent and was sent. The mock echoes the real value.
	const script = `curl -sS -u x:$KEY https://api.test/echo >/tmp/echoed; grep -q '\*\*\*' /tmp/echoed || exit
		node -e 'fetch("https://api.test/echo", {headers: {authorization: "Bearer " + process.env.KEY}}).then(r => r.text()).then(answer => {
			const made = ["made", "in", "memory"].join("-"), encoded = btoa("x:" + ["only", "in", "base", "sixty", "four"].join("-"))
			fs.writeFileSync("/tmp/file", ["written", "to", "a", "file"].join("-"))
			console.log(answer.includes("***")); setInterval(() => [answer, made, encoded], 1e6) })'; sync`
	onEachEngine(t, func(u *user, provider string) {
		cmd := u.start(w.args(u, script, provider, "-e", "PLAIN=passed-as-a-variable")...)
		s := sweep{found: map[string]bool{}, wanted: map[string]string{
			"the secret": w.secret,
			"a variable": "passed-as-a-variable", "memory": "made-in-memory", "a file": "written-to-a-file",
			"base64": "only-in-base-sixty-four",
		}}
		for _, pid := range testenv.Descendants(cmd.Process.Pid) {
			s.process(pid)
			if testenv.ReadProc(pid, "comm") == "node\n" {
				s.file(fmt.Sprintf("/proc/%d/root/tmp/echoed", pid))
			}
		}
		require.NoError(u, filepath.WalkDir(u.stateDir, func(path string, _ fs.DirEntry, _ error) error {
			s.file(path)
			return nil
		}))
		assert.Equal(u, map[string]bool{"the secret": false, "a variable": true, "memory": true, "a file": true,
			"base64": true}, s.found)
		require.NoError(u, cmd.Process.Signal(os.Interrupt))
		require.NoError(u, cmd.Process.Signal(unix.SIGTERM))
		statusOf(cmd)
	})
}

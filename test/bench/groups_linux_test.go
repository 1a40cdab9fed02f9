package bench

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/egress"
)

// answering serves a connection that first says how many bytes each of its questions is to be answered with.
const answering = `
import socket
server = socket.create_server(("127.0.0.1", 7))
while True:
    conn, _ = server.accept()
    conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    answer = bytes(int(conn.recv(12) or 0))
    while conn.recv(1):
        conn.sendall(answer)
`

// asking takes a host, a number of questions and the size of an answer, and prints the milliseconds for each.
const asking = `
import socket, sys, time
host, count, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
conn, buffer = socket.create_connection((host, 7)), bytearray(1 << 20)
conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
conn.sendall(b"%12d" % size)
began = time.perf_counter()
for _ in range(count):
    conn.sendall(b"?")
    left = size
    while left:
        left -= conn.recv_into(buffer) or sys.exit("cut short")
print((time.perf_counter() - began) * 1000 / count)
`

// BenchmarkLink has one program ask another, over a link and within one guest.
func BenchmarkLink(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		e.spec.Image = "host"
		server := sandbox.Cmd{Args: []string{"/usr/bin/python3", "-c", answering}}
		g, err := e.manager.StartGroup(b.Context(), sandbox.GroupSpec{Members: []sandbox.Member{
			{Name: "far", Spec: e.spec, Cmd: server, Port: 7},
			{Name: "near", Spec: e.spec, Cmd: server, Port: 7, Links: []egress.Link{{Name: "far"}}},
		}})
		require.NoError(b, err)
		defer g.Close()
		ask := func(host string, count, size int) func() float64 {
			return func() float64 {
				var out strings.Builder
				args := []string{"/usr/bin/python3", "-c", asking, host, fmt.Sprint(count), fmt.Sprint(size)}
				e.exec(g.Member("near"), sandbox.Cmd{Args: args, Stdout: &out})
				each, err := strconv.ParseFloat(strings.TrimSpace(out.String()), 64)
				require.NoError(b, err)
				return each
			}
		}
		b.Run("round-trip", func(b *testing.B) {
			count, loopback := sized(2000, 1), comparedWith("loopback")
			pick(e, loopback.atMostMore(0.3), loopback).measure(b, "ms", ask("far", count, 1), ask("127.0.0.1", count, 1))
		})
		b.Run("100-MB", func(b *testing.B) {
			size, loopback := sized(100_000_000, 1), comparedWith("loopback")
			within := comparison{loopback.baseline, "500 ms, or 200 MB/s", func(ours, _ float64) bool { return ours <= 500 }}
			pick(e, within, loopback).measure(b, "ms", ask("far", 1, size), ask("127.0.0.1", 1, size))
		})
	})
}

// BenchmarkForkStack has a web application, PostgreSQL and Redis.
func BenchmarkForkStack(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		project, err := compose.Load(b.Context(), compose.Options{Files: []string{"../../compose/testdata/shop/compose.yaml"}})
		require.NoError(b, err)
		spec, err := project.Group(b.Context(), e.manager, compose.GroupOptions{Base: sandbox.Spec{Isolation: e.spec.Isolation, Provider: e.spec.Provider}})
		require.NoError(b, err)
		for i := range spec.Members {
			spec.Members[i].Spec.Image = "host"
		}
		parent, err := e.manager.StartGroup(b.Context(), spec)
		require.NoError(b, err)
		defer parent.Close()
		untilItAnswers := func(start func() (*sandbox.Group, error)) benchSide {
			return func() (_, _ func()) {
				var g *sandbox.Group
				return func() {
					g, err = start()
					require.NoError(b, err)
					e.exec(g.Member("web"), sandbox.Cmd{Args: []string{"curl", "-fs", "localhost:8000"}})
				}, func() { require.NoError(b, g.Close()) }
			}
		}
		comparedWith("bringing it up").faster(3).compare(b, untilItAnswers(func() (*sandbox.Group, error) {
			forks, err := parent.Fork(b.Context(), 1, sandbox.ForkOptions{Memory: true})
			return append(forks, nil)[0], err
		}), untilItAnswers(func() (*sandbox.Group, error) { return e.manager.StartGroup(b.Context(), spec) }))
	})
}

//go:build sandbox_kubernetes

package kubernetes_test

import (
	"fmt"
	"regexp"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/kubernetes"
)

// sum adds up the numbers that follow a pattern at the start of a line.
func sum(b *testing.B, text, pattern string) (total float64) {
	for _, match := range regexp.MustCompile(`(?m)^`+pattern+` +(\S+)`).FindAllStringSubmatch(text, -1) {
		number, err := strconv.ParseFloat(match[1], 64)
		require.NoError(b, err)
		total += number
	}
	return total
}

// BenchmarkIdleSandbox gives the figures for docs/scaling.md: what each further sandbox costs its owner, its node and
// the API server.
func BenchmarkIdleSandbox(b *testing.B) {
	const count = 6
	plain := clustertest.Options(b)
	observer := create(b, open(b, plain), sandbox.Spec{})
	measure := func() map[string]float64 {
		var own runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&own)
		kubectl(b, "", "get", "--raw", "/debug/pprof/heap?gc=1&debug=1")
		server := kubectl(b, "", "get", "--raw", "/metrics")
		return map[string]float64{
			"owner-KiB":  float64(own.HeapAlloc+own.StackInuse) / (1 << 10),
			"node-MiB":   -sum(b, output(b, observer, "cat /proc/meminfo"), "MemAvailable:") / (1 << 10),
			"server-KiB": sum(b, server, "(?:go_gc_heap_live_bytes|go_memstats_stack_inuse_bytes)") / (1 << 10),
			"pod-writes": sum(b, server, `apiserver_request_total\{.*resource="pods".*verb="(?:POST|PATCH|PUT|DELETE)".*\}`),
		}
	}
	for _, opts := range []kubernetes.Options{plain, clustertest.UnderRunsc(plain)} {
		b.Run(fmt.Sprint(kubernetes.New(opts).Isolation()), func(b *testing.B) {
			m := open(b, opts)
			create(b, m, sandbox.Spec{})
			for b.Loop() {
				before := measure()
				for range count {
					output(b, create(b, m, sandbox.Spec{}), "true")
				}
				for unit, after := range measure() {
					b.ReportMetric((after-before[unit])/count, unit)
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

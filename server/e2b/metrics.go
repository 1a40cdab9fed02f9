package e2b

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
)

var sampleInterval = 5 * time.Second

// maxSamples make an hour.
const maxSamples = 720

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
}

// A meter has a run's samples, oldest first.
type meter struct {
	mu      sync.Mutex
	samples []metric
	cpuTime time.Duration
}

// measure is bounded, since the guest answers a part of it. It notes how much the guest has written.
func (g *guest) measure(ctx context.Context) (_ sandbox.Usage, ok bool) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	usage, err := g.Usage(ctx)
	if err != nil {
		return usage, false
	}
	g.disk.Store(min(max(0, usage.Disk), g.Info().Limits.Disk))
	return usage, true
}

func (g *guest) sample(ctx context.Context) {
	usage, ok := g.measure(ctx)
	if !ok {
		return
	}
	m, info, now := &g.meter, g.Info(), time.Now().UTC()
	m.mu.Lock()
	defer m.mu.Unlock()
	since, cpus := info.Created, max(1, math.Ceil(info.Limits.CPUs))
	if n := len(m.samples); n > 0 {
		since, m.samples = m.samples[n-1].Timestamp, m.samples[max(0, n-maxSamples+1):]
	}
	share := min(1, max(0, float64(usage.CPU-m.cpuTime)/float64(max(now.Sub(since), 1))/cpus))
	m.cpuTime, m.samples = usage.CPU, append(m.samples, metric{
		Timestamp: now, TimestampUnix: now.Unix(), CPUCount: int(cpus), CPUUsedPct: math.Round(share*1000) / 10,
		MemUsed: usage.Memory, MemTotal: info.Limits.Memory, DiskUsed: usage.Disk, DiskTotal: info.Limits.Disk,
	})
}

func (m *meter) between(start, end int64) []metric {
	m.mu.Lock()
	defer m.mu.Unlock()
	found := []metric{}
	for _, sample := range m.samples {
		if start <= sample.TimestampUnix && sample.TimestampUnix <= end {
			found = append(found, sample)
		}
	}
	return found
}

func (*Server) metrics(r *http.Request, e *entry) (reply, error) {
	query := r.URL.Query()
	start, startErr := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.FormatInt(math.MaxInt64, 10)), 10, 64)
	if startErr != nil || endErr != nil {
		return reply{}, badRequest("start and end are whole seconds since 1970")
	}
	g := e.guest.Load()
	if g == nil {
		return reply{status: http.StatusOK, body: []metric{}}, nil
	}
	if len(g.meter.between(0, math.MaxInt64)) == 0 {
		g.sample(r.Context())
	}
	return reply{status: http.StatusOK, body: g.meter.between(start, end)}, nil
}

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

// sampleInterval is how often a running sandbox's usage is measured. Tests shorten it.
var sampleInterval = 5 * time.Second

// maxSamples is the number of samples that are kept, which covers an hour.
const maxSamples = 720

// A metric is one sample, as a client gets it.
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

// A meter keeps the samples of one instance.
type meter struct {
	// mu guards the fields below.
	mu sync.Mutex
	// samples are oldest first.
	samples []metric
	// cpuTime is the processor time that had been used at the last sample.
	cpuTime time.Duration
}

// measure returns the sandbox's usage, and updates inst.disk. It waits a second at most, since the guest
// supplies part of the answer.
func (inst *instance) measure(ctx context.Context) (_ sandbox.Usage, ok bool) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	usage, err := inst.Usage(ctx)
	if err != nil {
		return usage, false
	}
	inst.disk.Store(min(max(0, usage.Disk), inst.Info().Limits.Disk))
	return usage, true
}

// sample measures the sandbox, and adds the result to its meter.
func (inst *instance) sample(ctx context.Context) {
	if usage, ok := inst.measure(ctx); ok {
		inst.meter.add(usage, inst.Info(), time.Now().UTC())
	}
}

// add appends a sample, whose share of the CPUs is that since the sample before.
func (m *meter) add(usage sandbox.Usage, info sandbox.Info, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	since := info.Created
	if n := len(m.samples); n > 0 {
		since = m.samples[n-1].Timestamp
		m.samples = m.samples[max(0, n-maxSamples+1):]
	}
	cpus := max(1, math.Ceil(info.Limits.CPUs))
	elapsed := max(now.Sub(since), 1)
	share := min(1, max(0, float64(usage.CPU-m.cpuTime)/float64(elapsed)/cpus))
	m.cpuTime = usage.CPU
	m.samples = append(m.samples, metric{
		Timestamp: now, TimestampUnix: now.Unix(), CPUCount: int(cpus), CPUUsedPct: math.Round(share*1000) / 10,
		MemUsed: usage.Memory, MemTotal: info.Limits.Memory, DiskUsed: usage.Disk, DiskTotal: info.Limits.Disk,
	})
}

// between returns the samples from start to end, which are in seconds since 1970.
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

// metrics serves GET /sandboxes/{id}/metrics. A paused sandbox has no samples.
func (*Server) metrics(r *http.Request, e *entry) (reply, error) {
	query := r.URL.Query()
	start, startErr := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.FormatInt(math.MaxInt64, 10)), 10, 64)
	if startErr != nil || endErr != nil {
		return reply{}, badRequest("start and end are whole seconds since 1970")
	}
	inst := e.liveInstance()
	if inst == nil {
		return reply{status: http.StatusOK, body: []metric{}}, nil
	}
	if len(inst.meter.between(0, math.MaxInt64)) == 0 {
		inst.sample(r.Context())
	}
	return reply{status: http.StatusOK, body: inst.meter.between(start, end)}, nil
}

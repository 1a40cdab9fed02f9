package lategc

import (
	"os"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestOnlyTheFirstCollectionIsPutOff(t *testing.T) {
	if os.Getenv("GOGC") != "" {
		t.Skip("GOGC is set")
	}
	read := func(name string) uint64 {
		samples := []metrics.Sample{{Name: name}}
		metrics.Read(samples)
		return samples[0].Value.Uint64()
	}
	const percent, collections = "/gc/gogc:percent", "/gc/cycles/total:gc-cycles"
	if read(collections) == 0 {
		assert.EqualValues(t, firstPercent, read(percent))
	}
	runtime.GC()
	assert.Eventually(t, func() bool { return read(percent) == 100 }, time.Minute, time.Millisecond)
}

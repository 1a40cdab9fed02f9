package wasm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"syscall"
	"time"
)

// wazero's compiler cannot be interrupted, and a small function can cost it gigabytes. So it runs in a worker: a
// copy of the calling program, which can be killed. This file is the worker's side, and precompile.go the other.

const (
	// workerVariable holds a workerJob, as JSON. It makes a worker of a program that is started as workerName.
	workerVariable = "SANDBOX_WASM_COMPILE"
	workerName     = "sandbox-wasm-compiler"
	// reportPrefix sets a workerReport apart from what other packages print while they are initialized.
	reportPrefix = "sandbox-wasm-report "

	sampleInterval = 2 * time.Millisecond
	// reportStep is by how much the worker's memory grows between two reports.
	reportStep = 512 << 10
)

// A workerJob says what to compile. The module comes on standard input, and the worker exits when that closes.
type workerJob struct {
	// Dir is where the machine code goes.
	Dir        string
	ModuleSize int64
	// Memory is how many bytes the worker may take, beyond what it has when it begins.
	Memory int64
	// ProcessorTime is how long the worker may compute.
	ProcessorTime time.Duration
}

// A workerReport is a line of the worker's output. The first is empty, and says that the worker has started.
type workerReport struct {
	// Peak is the most memory that the job has taken so far.
	Peak int64
	// TooSlow says that the worker has used up its processor time, and is exiting.
	TooSlow bool
	// Done marks the last report, which has either Error or Kept: the heap that the compiled module holds on to.
	Done  bool
	Error string
	Kept  int64
}

func init() {
	job := os.Getenv(workerVariable)
	if job == "" || len(os.Args) != 1 || os.Args[0] != workerName {
		return
	}
	// These reach a whole process group. Whether they end the compilation is for the parent to decide.
	signal.Ignore(os.Interrupt, syscall.SIGTERM)
	w := new(worker)
	w.report(workerReport{})
	kept, err := w.run(job)
	last := workerReport{Done: true, Kept: kept}
	if err != nil {
		last.Error = fmt.Sprintf("%.1000s", err)
	}
	w.report(last)
	os.Exit(0)
}

// A worker is the state of the process that compiles one module.
type worker struct {
	// mu guards peak and the output. baseline is set before watch starts.
	mu sync.Mutex
	// baseline is the memory that the program had before the job.
	baseline int64
	peak     int64
}

// run does the job, and returns the heap that the compiled module keeps.
func (w *worker) run(encodedJob string) (kept int64, _ error) {
	if os.Geteuid() != os.Getuid() || os.Getegid() != os.Getgid() { // any user could then choose where the job writes
		return 0, errors.New("a setuid or setgid program cannot compile modules")
	}
	var job workerJob
	if err := json.Unmarshal([]byte(encodedJob), &job); err != nil {
		return 0, err
	}
	ctx := context.Background()
	compiler, err := newRuntime(ctx, job.Dir)
	if err != nil {
		return 0, err
	}
	heapBefore := liveHeap()
	w.baseline = memoryInUse()
	// The collector aims below the limit, so that garbage alone does not exceed it.
	debug.SetGCPercent(100)
	debug.SetMemoryLimit(w.baseline + job.Memory - job.Memory/4)
	go w.watch(job)

	binary := make([]byte, job.ModuleSize)
	if _, err := io.ReadFull(os.Stdin, binary); err != nil {
		return 0, err
	}
	go exitWithParent()
	code, err := compileModule(ctx, compiler, binary)
	if err != nil {
		return 0, err
	}
	code.ExportedFunctions() // this makes wazero describe every function, as it will in the parent
	kept = max(0, liveHeap()-heapBefore)
	runtime.KeepAlive(code)
	return kept, nil
}

// exitWithParent ends the worker when the parent closes its standard input.
func exitWithParent() {
	_, _ = io.Copy(io.Discard, os.Stdin) // an error also means that the parent has gone
	os.Exit(1)
}

// watch reports the worker's growth. Beyond the job's limits, it exits without waiting to be killed.
func (w *worker) watch(job workerJob) {
	most := job.Memory
	deadline := processorTime() + job.ProcessorTime
	var reported int64
	for range time.Tick(sampleInterval) {
		if processorTime() > deadline {
			w.report(workerReport{TooSlow: true})
			os.Exit(1)
		}
		used := memoryInUse() - w.baseline
		if used > most {
			debug.FreeOSMemory() // one large allocation can outrun the collector
			used = memoryInUse() - w.baseline
		}
		if used >= reported+reportStep || used > most {
			reported = w.report(workerReport{Peak: used})
		}
		if used > most {
			os.Exit(1)
		}
	}
}

// report prints r with the highest peak so far, which it returns.
func (w *worker) report(r workerReport) int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.peak = max(w.peak, r.Peak)
	r.Peak = w.peak
	line, _ := json.Marshal(r) // a report has only numbers and text, so it always marshals
	fmt.Printf("\n%s%s\n", reportPrefix, line)
	return w.peak
}

// memoryInUse returns what Go has from the system and has not given back.
func memoryInUse() int64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() - samples[1].Value.Uint64())
}

// liveHeap collects garbage, and returns the bytes that are still in use.
func liveHeap() int64 {
	runtime.GC()
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64())
}

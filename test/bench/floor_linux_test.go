package bench

import "testing"

// BenchmarkFloor sets the library against the part of a row's work that is the engine's, with nothing around it.
func BenchmarkFloor(b *testing.B) {
	b.Run("CreateRunClose", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			runtime := e.bareRuntime("work", "run", "true")
			runtime.run("run", newID()) // which makes the mount points
			if e.program == "runc" {
				runtime.edit(confine)
			}
			comparedWith("a Go program that forks").compare(b, e.cycle(runTrue), runtime.coldStart())
		})
	})
	b.Run("Exec", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			sb := e.create()
			comparedWith("a fork").compare(b, always(func() {
				e.exec(sb, runTrue)
			}), always(e.rawWorker().ask(0, 1, "run", "true")))
		})
	})
	b.Run("Output", func(b *testing.B) {
		onEachEngine(b, func(b *testing.B, e engine) {
			size := sized(256, 1) * mebibyte
			comparedWith("a pipe, then the socket").atMost(1.15).compare(b, e.printing(size),
				always(e.rawWorker().ask(0, size+1, "run", "work", "print", size)))
		})
	})
	b.Run("Download", func(b *testing.B) {
		e, mock := onRuntime(b, "runsc"), startCDN(b)
		curl := download(sized(256, 1) * mebibyte)
		comparedWith("runsc with its own network").compare(b, curl.in(e, mock), curl.inBareRunsc(e, mock))
	})
}

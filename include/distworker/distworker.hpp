// distworker for C++17: a header-only wrapper of distworker.h, whose rules all apply.
// SPDX-License-Identifier: Apache-2.0
//
//   namespace dw = distworker;
//   dw::Worker worker(dw::Config().sub_workers(1));
//   worker.init();
//   std::vector<double> x(1000, 1.0);
//   double sum = 0;
//   worker.submit(dw::on_sub(), [](dw::Span<const double> x, double& sum) {
//     sum = std::accumulate(x.begin(), x.end(), 0.0);
//   }, dw::in(x), dw::out(sum));
//   worker.drain();
//
// Include this file, not its parts. cpp/worker.hpp is the place to start reading.

#ifndef DISTWORKER_HPP
#define DISTWORKER_HPP

#if __cplusplus < 201703L
#error "distworker.hpp needs C++17 or later; distworker.h works with any version"
#else

#include "cpp/arguments.hpp"
#include "cpp/error.hpp"
#include "cpp/future.hpp"
#include "cpp/graph.hpp"
#include "cpp/handles.hpp"
#include "cpp/invoke.hpp"
#include "cpp/job.hpp"
#include "cpp/lists.hpp"
#include "cpp/loop.hpp"
#include "cpp/options.hpp"
#include "cpp/updates.hpp"
#include "cpp/views.hpp"
#include "cpp/worker.hpp"

#endif
#endif

//! Whole dispatches and combines, with each option.

use mori::moe::*;
use mori::*;

use crate::support::*;

/// Two ranks with two tokens each, of one element. Rank 0 has the experts 0 and 1.
pub struct Layer {
    pub plan: Plan,
    pub tokens: Buffer<f32>,
    pub ids: Buffer<i32>,
    pub weights: Buffer<f32>,
    pub route: Route,
    pub out: Buffer<f32>,
}

impl Layer {
    pub fn options(layout: Layout) -> PlanOptions {
        PlanOptions::new(4, 2, 2, 1, DType::F32).layout(layout)
    }

    pub fn new(comm: &Communicator, options: &PlanOptions, stream: &Stream) -> Result<Self> {
        let (plan, rank) = (Plan::new(comm, options)?, comm.rank());
        Ok(Self {
            tokens: Buffer::from_slice(&[[1.0, 2.0], [3.0, 4.0]][rank], stream)?,
            ids: Buffer::from_slice(&[[0, 1, 3, -1], [2, 0, 3, 2]][rank], stream)?,
            weights: Buffer::from_slice(&[0.5, 2.0, 4.0, 8.0], stream)?,
            route: Route::new(&plan, 2, stream)?,
            out: Buffer::zeros(2, stream)?,
            plan,
        })
    }

    pub fn dispatch(&self) -> Dispatch<'_> {
        Dispatch::new(&self.tokens, &self.ids, &self.route).weights(&self.weights)
    }
}

/// What the expert layout gives each rank for experts that change nothing.
pub const WEIGHTED: [[f32; 2]; 2] = [[2.5, 8.0], [7.5, 48.0]];

fn first<T: Plain>(view: &View<T>, len: usize, stream: &Stream) -> Vec<T> {
    view.slice(..len).to_vec(stream).unwrap()
}

#[test]
fn the_token_layout() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Token), stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        assert_eq!(layer.plan.experts_of(1)?, 2..4);
        slot.dispatch(&layer.dispatch(), stream)?;
        let (got, rows) = (slot.received(), slot.received().tokens::<f32>());
        assert_eq!((got.capacity, got.count.to_vec(stream)?[0]), (4, [2, 3][rank]));
        assert_eq!(first(&rows, 2, stream), [[1.0, 3.0], [2.0, 3.0]][rank]);
        assert_eq!(first(&got.expert_ids, 4, stream), [[0, 1, 2, 0], [3, -1, 2, 0]][rank]);
        assert_eq!(first(&got.weights, 2, stream), [[0.5, 2.0], [4.0, 8.0]][rank]);
        assert_eq!(first(&got.source_ranks, 2, stream), [0, 1]);
        assert_eq!(first(&got.source_indices, 2, stream), [[0, 0], [1, 0]][rank]);
        assert!(got.expert_counts.is_empty());
        slot.combine(&Combine::new(&rows, &layer.route, &layer.out), stream)?;
        assert_eq!(layer.out.to_vec(stream)?, [[1.0, 2.0], [6.0, 4.0]][rank]);
        Ok(())
    });
}

#[test]
fn the_expert_layout_with_padding_and_each_weighting() {
    ranks(2, |comm, stream| {
        let options = Layer::options(Layout::Expert).alignment(4).zero_padding(true);
        let layer = Layer::new(comm, &options, stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        let (got, rows) = (slot.received(), slot.received().tokens::<f32>());
        rows.slice(..8).write(&[9.0; 8], stream)?;
        comm.host_barrier()?;
        slot.dispatch(&layer.dispatch(), stream)?;
        assert_eq!(got.expert_offsets.to_vec(stream)?, [0, 4, 8]);
        assert_eq!(got.expert_counts.to_vec(stream)?, [[2, 1], [2, 2]][rank]);
        let wanted = [[1., 3., 0., 0., 1., 0., 0., 0.], [3., 4., 0., 0., 2., 4., 0., 0.]];
        assert_eq!(first(&rows, 8, stream), wanted[rank]);

        let (answers, threes) = (slot.combine_buffer(), Buffer::from_slice(&[3.0; 4], stream)?);
        answers.copy_from(&rows, stream)?;
        let combine = Combine::new(&answers, &layer.route, &layer.out);
        for (combine, wanted) in [
            (combine.clone(), WEIGHTED),
            (combine.clone().unweighted(true), [[2.0, 2.0], [6.0, 8.0]]),
            (combine.weights(&threes), [[6.0, 6.0], [18.0, 24.0]]),
        ] {
            slot.combine(&combine, stream)?;
            assert_eq!(layer.out.to_vec(stream)?, wanted[rank]);
        }
        Ok(())
    });
}

#[test]
fn a_backward_pass_of_another_width() {
    ranks(2, |comm, stream| {
        let mut options = Layer::options(Layout::Expert).expert_capacity(2);
        options.hidden = 4;
        let layer = Layer::new(comm, &options, stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        let kept = Buffer::<f32>::zeros(4, stream)?;
        let into = ReceiveInto::new(4).tokens(&kept);
        slot.dispatch_into(&layer.dispatch().hidden(1), &into, stream)?;

        let dy = Buffer::from_slice(&[1.0f32, 2.0, 3.0, 4.0], stream)?;
        let (dx, dweights) = (Buffer::zeros(4, stream)?, Buffer::zeros(4, stream)?);
        slot.dispatch(&Dispatch::replay(&dy, &layer.route).hidden(2), stream)?;
        let rows = slot.received().tokens::<f32>().slice(..8);
        let combine = Combine::new(&rows, &layer.route, &dx).hidden(2).unweighted(true);
        slot.combine(&combine.weight_gradients(&kept, &dweights), stream)?;
        assert_eq!(dx.to_vec(stream)?, [[2.0, 4.0, 3.0, 4.0], [2.0, 4.0, 6.0, 8.0]][rank]);
        assert_eq!(dweights.to_vec(stream)?, [[1.0, 1.0, 2.0, 0.0], [3.0, 3.0, 4.0, 4.0]][rank]);
        Ok(())
    });
}

#[test]
fn every_array_can_be_copied_out() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Expert).scale_bytes(8), stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        let scales = Buffer::from_slice(&[[1u32, 2, 3, 4], [5, 6, 7, 8]][rank], stream)?;
        let ints = |len| Buffer::<i32>::zeros(len, stream).unwrap();
        let [count, ids, sources, indices, counts, offsets] = [1, 4, 4, 4, 2, 3].map(ints);
        let (weights, arrived) = (Buffer::zeros(4, stream)?, Buffer::<u32>::zeros(8, stream)?);
        let into = ReceiveInto::new(4).count(&count).expert_ids(&ids).weights(&weights);
        let into = into.source_ranks(&sources).source_indices(&indices).scales(&arrived);
        let into = into.expert_counts(&counts).expert_offsets(&offsets);
        slot.dispatch_into(
            &layer.dispatch().scales(&scales, 2).column_scales(true),
            &into,
            stream,
        )?;
        let got = slot.received();
        for (copy, view) in [(&count, &got.count), (&counts, &got.expert_counts)] {
            assert_eq!(copy.to_vec(stream)?, view.to_vec(stream)?);
        }
        assert_eq!(offsets.to_vec(stream)?, [[0, 2, 3], [0, 2, 4]][rank]);
        assert_eq!(first(&ids, 3, stream), [[0, 0, 1], [2, 2, 3]][rank]);
        assert_eq!(first(&sources, 3, stream), [[0, 1, 0], [1, 1, 0]][rank]);
        assert_eq!(first(&indices, 3, stream), [[0, 0, 0], [0, 1, 1]][rank]);
        assert_eq!(first(&weights, 3, stream), [[0.5, 2.0, 2.0], [0.5, 8.0, 4.0]][rank]);
        assert_eq!(first(&arrived, 3, stream), [[1, 5, 1], [5, 7, 3]][rank]);
        assert_eq!(first(&arrived.slice(4..), 3, stream), [[2, 6, 2], [6, 8, 4]][rank]);
        Ok(())
    });
}

#[test]
fn quantizing_with_a_rank_that_has_no_tokens() {
    ranks(2, |comm, stream| {
        let options = PlanOptions::new(2, 1, 1, 128, DType::F8E4M3Fn).scale_bytes(4);
        let (plan, rank) = (Plan::new(comm, &options)?, comm.rank());
        assert_eq!(plan.options().combine_dtype, Some(DType::Bf16));
        let tokens = Buffer::from_slice(&vec![Bf16::from_f32(672.0); 128 * rank], stream)?;
        let ids = Buffer::from_slice(&vec![0i64; rank], stream)?;
        let weights = Buffer::from_slice(&vec![1.0; rank], stream)?;
        let (route, slot) = (Route::new(&plan, rank, stream)?, plan.slot(0));
        let args = Dispatch::new(&tokens, &ids, &route).weights(&weights).quantize(DType::F8E4M3Fn);
        // 672 is 448 × 1.5, and half of it rounds to 320.
        for (power_of_two, scale, code) in [(false, 1.5, 0x7e), (true, 2.0, 0x7a)] {
            slot.dispatch(&args.clone().power_of_two(power_of_two), stream)?;
            let got = slot.received();
            assert_eq!(got.count.to_vec(stream)?, [1 - rank as i32]);
            if rank == 0 {
                assert_eq!(first(&got.scales::<f32>(), 1, stream), [scale]);
                assert_eq!(
                    first(&got.tokens::<F8E4M3Fn>(), 128, stream),
                    [F8E4M3Fn::from_bits(code); 128]
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_graph_follows_its_placement_and_counts_the_load() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Expert).local_experts(3), stream)?;
        let (plan, slot, rank) = (&layer.plan, layer.plan.slot(0), comm.rank());
        invalid(Placement::new(plan, &[[0, 1]], stream), "1 lists");
        invalid(Placement::new(plan, &[[0, 1, 2, 3]; 2], stream), "local_experts is 3");
        let placement = Placement::new(plan, &[vec![3], vec![0, 1, 2]], stream)?;
        let load = Buffer::zeros(4, stream)?;
        let args = layer.dispatch().placement(&placement).load(&load);
        let graph = Graph::capture(stream, || slot.dispatch(&args, stream))?;
        graph.launch(stream)?;
        assert_eq!(slot.received().expert_counts.to_vec(stream)?, [[2, 0, 0], [2, 1, 2]][rank]);
        placement.write(plan, &[[1, -1, 0], [2, 3, -1]], stream)?;
        graph.launch(stream)?;
        assert_eq!(slot.received().expert_counts.to_vec(stream)?, [[1, 0, 2], [2, 2, 0]][rank]);
        assert_eq!(load.to_vec(stream)?, [[2, 2, 0, 2], [2, 0, 4, 2]][rank]);
        Ok(())
    });
}

#[test]
fn options_are_completed_and_views_keep_the_plan() {
    ranks(2, |comm, stream| {
        let options = Layer::options(Layout::Token).combine_dtype(DType::F16).blocks(2);
        let layer = Layer::new(comm, &options, stream)?;
        let completed = options.clone().slots(1).local_experts(2).max_received(4);
        assert_eq!(layer.plan.options().clone().alignment(0), completed);
        assert!(options.clone().scale_bytes(1 << 12).slot_bytes(2)? > options.slot_bytes(2)?);
        assert_ne!(options.slot_bytes_on_nodes(2, 1)?, options.slot_bytes(2)?);
        assert_eq!(layer.plan.slot(0).combine_buffer::<F16>().len(), 4);
        layer.plan.slot(0).dispatch(&layer.dispatch(), stream)?;
        comm.synchronize(stream)?;
        let count = layer.plan.slot(0).received().count.clone();
        drop(layer);
        assert_eq!(count.to_vec(stream)?, [[2], [3]][comm.rank()]);
        Ok(())
    });
}

#[test]
fn bad_arguments_are_refused_and_an_overflow_fails_the_communicator() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Token).max_received(2), stream)?;
        let (slot, none) = (layer.plan.slot(0), Buffer::zeros(0, stream)?);
        invalid(Route::new(&layer.plan, 3, stream), "tokens");
        invalid(slot.dispatch(&layer.dispatch().weights(&none), stream), "weights has 0 bytes");
        let into = |into| slot.dispatch_into(&layer.dispatch(), &into, stream);
        invalid(into(ReceiveInto::new(2).weights(&none)), "out.weights is empty");
        invalid(
            into(ReceiveInto::new(2).expert_ids(&layer.ids)),
            "must not overlap out.expert_ids",
        );
        comm.host_barrier()?;
        let result = slot.dispatch(&layer.dispatch(), stream).and(comm.synchronize(stream));
        fails(result, ErrorKind::ResourceExhausted, "needs 3 rows");
        Ok(())
    });
}

#[test]
fn peers_cannot_change_the_ids_of_a_dispatch() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Token), stream)?;
        let (slot, shared) = (layer.plan.slot(0), Symmetric::<i32>::zeros(comm, 4)?);
        let args = Dispatch::new(&layer.tokens, &shared, &layer.route);
        refused(slot.dispatch(&args, stream), "expert_ids must not be in symmetric memory");

        let graph = Graph::capture(stream, || slot.dispatch(&layer.dispatch(), stream))?;
        let registered = Symmetric::register(comm, &layer.ids)?;
        refused(graph.launch(stream), "expert_ids must not be in symmetric memory");
        registered.free()?;
        graph.launch(stream)?;
        refused(Symmetric::register(comm, &layer.ids), "in use");
        comm.synchronize(stream)
    });
}

#[test]
fn repeats_share_a_row_in_a_call_with_a_smaller_capacity() {
    ranks(2, |comm, stream| {
        let options = Layer::options(Layout::Expert).expert_capacity(8).merge_repeats(true);
        let layer = Layer::new(comm, &options, stream)?;
        layer.ids.write(&[0; 4], stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        slot.dispatch(&layer.dispatch().expert_capacity(4), stream)?;
        let (got, rows) = (slot.received(), slot.received().tokens::<f32>());
        assert_eq!(got.expert_offsets.to_vec(stream)?, [0, 4, 8]);
        assert_eq!(got.expert_counts.to_vec(stream)?, [[4, 0], [0, 0]][rank]);
        slot.combine(&Combine::new(&rows, &layer.route, &layer.out), stream)?;
        assert_eq!(layer.out.to_vec(stream)?, [[2.5, 24.0], [7.5, 48.0]][rank]);
        Ok(())
    });
}

#[test]
fn ranks_whose_scales_differ_in_type_are_told() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Token).scale_bytes(4), stream)?;
        let (floats, words) = (Buffer::<f32>::zeros(2, stream)?, Buffer::<u32>::zeros(2, stream)?);
        let slot = layer.plan.slot(0);
        slot.dispatch(&layer.dispatch().scales(&words, 1), stream)?;
        comm.host_barrier()?;
        let own = match comm.rank() {
            0 => layer.dispatch().scales(&floats, 1),
            _ => layer.dispatch().scales(&words, 1),
        };
        let error = slot.dispatch(&own, stream).unwrap_err();
        assert!(error.to_string().contains("made different calls"), "{error}");
        Ok(())
    });
}

#[test]
fn tokens_of_a_type_without_a_dtype_have_their_width_in_elements() {
    ranks(2, |comm, stream| {
        let layer = Layer::new(comm, &Layer::options(Layout::Token), stream)?;
        let (slot, rank) = (layer.plan.slot(0), comm.rank());
        let words = Buffer::from_slice(&[[70_001u32, 70_002], [70_003, 70_004]][rank], stream)?;
        let kept = Buffer::<u32>::zeros(4, stream)?;
        let dispatch = Dispatch::new(&words, &layer.ids, &layer.route);
        slot.dispatch_into(&dispatch, &ReceiveInto::new(4).tokens(&kept), stream)?;
        assert_eq!(first(&kept, 2, stream), [[70_001, 70_003], [70_002, 70_003]][rank]);

        let pairs = Buffer::from_slice(&[[-1i16, -2, -3, -4], [-5, -6, -7, -8]][rank], stream)?;
        slot.dispatch(&Dispatch::replay(&pairs, &layer.route).hidden(2), stream)?;
        let rows = slot.received().tokens::<i16>();
        assert_eq!(first(&rows, 4, stream), [[-1, -2, -5, -6], [-3, -4, -5, -6]][rank]);
        Ok(())
    });
}

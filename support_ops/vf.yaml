# The functions that torch.nn calls through torch._VF. They are the same objects as torch.<name>.
[gru, gru_cell, lstm, lstm_cell, rnn_relu, rnn_relu_cell, rnn_tanh, rnn_tanh_cell,
 _pack_padded_sequence, _pad_packed_sequence]
